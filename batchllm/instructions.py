"""The instruction sets that the kernels are compiled for, and the tile that fills the registers."""

from typing import NamedTuple


class InstructionSet(NamedTuple):
    cpu: str  # LLVM's names. They are not the host's, so equal sets round alike on all machines.
    features: str
    register: int  # lanes of 32 bits
    panel: int  # weight rows that are multiplied at once
    tile: int  # and input rows; 0 if the products are left to ggml

    @property
    def has_vnni(self) -> bool:
        return "vnni" in self.features


# The fastest first.
INSTRUCTION_SETS = {
    "AVX512_VNNI": InstructionSet("x86-64-v4", "+avx512vnni", 16, 64, 6),
    "AVX512": InstructionSet("x86-64-v4", "+avx512bw", 16, 64, 5),
    "AVX_VNNI": InstructionSet("x86-64-v3", "+avxvnni", 8, 16, 6),
    "AVX2": InstructionSet("x86-64-v3", "+avx2", 8, 16, 5),
    "NEON": InstructionSet("generic", "+neon", 4, 16, 0),
}
