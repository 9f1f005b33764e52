"""The kernels as machine code: made by a process of its own, and loaded without Numba."""

import hashlib
import os
import subprocess
import sys
import tempfile
from ctypes import CFUNCTYPE, c_int64
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from batchllm.errors import ModelError
from batchllm.instructions import INSTRUCTION_SETS


def fingerprint() -> str:
    """Changes whenever the machine code might."""
    try:
        versions = f"{version('numba')} {version('llvmlite')}"
    except PackageNotFoundError as error:
        raise ModelError(f"The CPU kernels need {error.name}: run `pip install numba`.") from error
    digest = hashlib.sha256(f"{versions} {INSTRUCTION_SETS}".encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def compile_kernels(instructions: str) -> bytes:
    target = INSTRUCTION_SETS[instructions]
    # A user's settings for Numba, such as NUMBA_DISABLE_JIT, are meant for other code.
    env = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    env |= {"NUMBA_CPU_NAME": target.cpu, "NUMBA_CPU_FEATURES": target.features, "NUMBA_OPT": "0"}
    root = str(Path(__file__).parents[3])
    start = (
        f"import sys; sys.path.append({root!r}); from {__package__}.compiler import main; main()"
    )
    with tempfile.TemporaryFile() as file:  # it has no name, so a kill leaves nothing behind
        command = [sys.executable, "-P", "-c", start, instructions, str(file.fileno())]
        done = subprocess.run(
            command, env=env, pass_fds=[file.fileno()], capture_output=True, text=True, check=False
        )
        if done.returncode:
            cause = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
            raise ModelError(f"Numba could not compile the CPU kernels ({cause}).")
        file.seek(0)
        return file.read()


class Loaded:
    """The addresses of the kernels in this process."""

    def __init__(self, code: bytes) -> None:
        import llvmlite.binding as llvm  # only workers that use the kernels pay for LLVM

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        address = self._engine.get_function_address
        self.watch, self.attend = address("watch"), address("attend")
        self.multiply, self.gelu = address("multiply"), address("gelu")
        self.set_aside_states, self.delta_net = address("set_aside_states"), address("delta_net")
        self.convolve, self.pass_on = address("convolve"), address("pass_on")
        self.pack_panel = CFUNCTYPE(None, c_int64, c_int64, c_int64)(address("pack_panel"))


@cache
def loaded(code: bytes) -> Loaded:
    try:
        return Loaded(code)
    except (ImportError, OSError, RuntimeError) as error:
        raise ModelError(
            f"llvmlite cannot load the CPU kernels ({error}). Install it again, or set "
            "`resources: {kernels: ggml}`."
        ) from error
