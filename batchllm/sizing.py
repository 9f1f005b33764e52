"""What a child process measures for the planner, and what the planner tells a worker."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

from batchllm.records import Request

MIB = 1 << 20
GIB = 1 << 30
MAX_SLOTS = 256  # llama_max_parallel_sequences()
SCAN_THREADS = 4  # that pick a worker's tokens; more would wait for the interpreter's lock
MASK_BYTES = 2  # one attention mask in F16
# Among packed weights, rounding hurts attention's values most, and theirs is a small matrix.
ALWAYS_16_BITS = ".attn_v."
FLOAT_FORMATS = ("F32", "F16", "BF16")
EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"  # after "blk.N"
SHARED_BY_CHANCE = 32  # the most tokens that unrelated rows start with alike


def size_text(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if abs(size) >= GIB else f"{size / MIB:.0f} MiB"


def private_memory(pid: int | None = None) -> int:
    """A process's RAM, without the mapped files that the kernel can drop or share."""
    try:
        info = psutil.Process(pid).memory_info()
    except psutil.NoSuchProcess:
        return 0
    return int(info.rss - getattr(info, "shared", 0))


@dataclass(frozen=True)
class Gpu:
    name: str  # ggml's, such as CUDA0, where the library can use the card
    description: str
    free: int
    total: int
    uuid: str | None = None  # NVIDIA cards only
    shares_ram: bool = False
    has_bf16: bool = False  # known for NVIDIA cards only


@dataclass(frozen=True)
class Build:
    """The installed llama.cpp."""

    version: str
    backends: tuple[str, ...]
    features: frozenset[str]  # vector instructions, as ggml names them
    gpus: tuple[Gpu, ...] = ()  # for CUDA, memory is 0 where NVML can tell: asking takes some
    cuda_uuids: tuple[str, ...] | None = None  # in CUDA's order; None without a driver
    has_accelerator: bool = False  # such as Apple's Accelerate, which runs no custom operations


@dataclass(frozen=True)
class ModelNeeds:
    """A model's memory use in bytes, as llama.cpp reports it."""

    weight_format: str
    layers: tuple[int, ...]  # the repeating layers, then the output layer
    input_layer: int  # always stays in RAM
    file_size: int
    parameters: int
    kv_per_token: int
    architecture: str = "llama"
    experts: tuple[int, ...] = ()  # their part of each layer
    layer_parameters: tuple[int, ...] = ()
    input_parameters: int = 0
    context_tokens: int = 8192
    window: int = 0  # the tokens that a sliding-window layer sees
    window_kv_per_token: int = 0  # those layers' part of `kv_per_token`
    state_per_slot: int = 0  # recurrent models
    compute_per_token: int = 0  # of a batch
    compute_per_slot: int = 0  # recurrent models
    mask_bytes: float = MASK_BYTES  # per KV cell and token of a batch
    output_per_slot: int = 0
    repacked: int = 0  # rearranged for this CPU, so each worker has its own copy
    attached: int = 0  # a projector or an adapter, of which each worker has its own
    embedding_width: int = 0
    process: int = 100 * MIB  # Python, the libraries and the vocabulary
    # The numbers in the matrices that our kernels would pack, a projector's included.
    quantized_weights: int = 0
    float_weights: int = 0
    encodes_images: bool = False

    @property
    def is_quantized(self) -> bool:
        return self.weight_format not in FLOAT_FORMATS

    def size_of_experts(self, layers: Iterable[int]) -> int:
        return sum(self.experts[layer] for layer in layers)


@dataclass(frozen=True)
class Sample:
    requests: int  # how many it stands for
    windows: list[list[Request]]  # neighbours in the order in which they will run
    longest: list[Request]  # empty if the windows hold every request
    has_images: bool = False  # in any request that it stands for


@dataclass(frozen=True)
class Thinking:
    tokens: int  # a row's most
    certain: bool  # or else the template leaves it to the model


@dataclass(frozen=True)
class JobShape:
    """Token counts of the pending requests, estimated from a sample."""

    requests: int
    prompt: float  # a request's mean
    fresh: float  # the part of that which the request before it does not share
    output: float  # the mean room reserved for an answer
    longest: int  # prompt and answer
    ceiling: int = 0  # no request can be longer, sampled or not
    usual: int = 0  # all but outliers are shorter
    has_outliers: bool = False  # and `longest` leaves them out
    shared_by_all: int = 0
    sequences: float = 1  # slots per request
    largest_block: int = 0  # tokens that must go into one batch together
    thinking: tuple[Thinking | None, ...] = ()  # for each step

    @property
    def usual_output(self) -> float:
        """Answers tend to use a part of their room."""
        return min(max(1, self.output), 128)

    @property
    def partly_shared(self) -> float:
        """The mean of what a request shares with its neighbours, but not with all others."""
        return max(0.0, self.prompt - self.fresh - self.shared_by_all)

    @property
    def tokens_to_compute(self) -> float:
        return self.requests * (self.fresh + self.usual_output * self.sequences)


@dataclass(frozen=True)
class KernelChoice:
    """Our own arithmetic for a CPU worker: always attention, and with `bits` the products too."""

    instructions: str
    bits: int = 0  # of the packed copy of a quantized matrix
    float_bits: int = 0  # and of one that the file has in floats


@dataclass(frozen=True)
class WorkerPlan:
    threads: int
    slots: int  # of each context
    kv_tokens: int  # of each context
    batch_tokens: int
    kv_type: str = "f16"
    cpus: tuple[int, ...] = ()  # pinned to these
    numa_node: int | None = None  # set if its cores may be lent within that node
    gpus: tuple[Gpu, ...] = ()
    gpu_layers: tuple[int, ...] = ()  # for each of `gpus`
    kernels: KernelChoice | None = None  # or else ggml's
    contexts: int = 1  # they share the weights, and take turns
    experts_in_ram: tuple[int, ...] = ()  # those of these layers, though the layers are on a GPU
    # If rows share no more tokens than this, sliding-window layers can keep only their windows.
    max_shared: int | None = None

    @property
    def all_slots(self) -> int:
        return self.slots * self.contexts

    def sequence_ids(self, window: int) -> int:
        """llama.cpp has a window for each, and cannot reuse shared cells. Spare ids hold those."""
        if self.max_shared is None:
            return self.slots
        shared = self.max_shared + SHARED_BY_CHANCE * self.slots // 2
        return self.slots + math.ceil(shared / window)

    @property
    def device(self) -> str:
        return "+".join(gpu.name for gpu in self.gpus).lower() or "cpu"
