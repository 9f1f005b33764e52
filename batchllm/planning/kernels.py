"""Whose arithmetic a CPU runs: ours or ggml's. The choice rests on facts, and never on a timing."""

from collections.abc import Iterator

from batchllm.instructions import INSTRUCTION_SETS
from batchllm.planning.plan import Plan, Problem
from batchllm.sizing import MIB, KernelChoice

# Without VNNI the inputs of an 8-bit product have 7 bits, which only such coarse weights drown out.
_COARSE_FORMATS = ("Q2_", "Q3_", "Q4_", "IQ", "MXFP4")
_CACHES_READ_AS_F16 = ("f16", "f32")
_TOKENS_TO_REPAY_PACKING = 256  # for each worker; both costs grow with the model
_SAVED_SECONDS = 5e-12  # of one thread, for each token and weight
_SAVED_IN_ATTENTION = 4e-11  # and for each token and byte of cache that it reads
# A job of a few rows is often a first try, so it must also repay compiling, which happens once.
_LOADING_SECONDS, _COMPILING_SECONDS, _FEW_ROWS = 0.25, 5, 16
_COMPILER_RAM = 384 * MIB


def kernel_options(plan: Plan) -> Iterator[tuple[KernelChoice | None, str]]:
    """For a plan with ggml's kernels: the choices from best to worst, each with its reason."""
    problem = plan.problem
    machine = problem.machine
    instructions = best_instructions(machine.cpu.features)
    if problem.wishes.kernels == "ggml":
        why = "as `resources` asks"
    elif not instructions or machine.build.has_accelerator:
        why = "ours are not made for this machine"
    elif not _repays(plan):
        why = "the job is too small to repay ours"
    else:
        why = "none of ours fits the memory and the `kv_type`"
        if machine.ram.free >= _COMPILER_RAM:
            yield from _our_options(instructions, problem)
    yield None, f"ggml's kernels: {why}"


def _our_options(instructions: str, problem: Problem) -> Iterator[tuple[KernelChoice, str]]:
    ours, off = f"our kernels for {instructions}", "(`kernels: ggml` turns this off)"
    needs, attends = problem.needs, problem.wishes.kv_type in _CACHES_READ_AS_F16
    why = "ggml's products suit this CPU"
    if INSTRUCTION_SETS[instructions].tile:
        choice = with_products(instructions, needs.weight_format, bool(needs.embedding_width))
        bits = choice.bits if needs.is_quantized else choice.float_bits
        yield choice, f"{ours}: {bits}-bit products{' and attention' if attends else ''} {off}"
        why = "packed weights do not fit"
    if attends:
        yield KernelChoice(instructions), f"{ours}: attention only, as {why} {off}"


def best_instructions(features: frozenset[str]) -> str | None:
    return next((name for name in INSTRUCTION_SETS if name in features), None)


def with_products(instructions: str, weight_format: str, embeds: bool) -> KernelChoice:
    """benchmarks/quality.py holds these widths to the quality gate."""
    if not INSTRUCTION_SETS[instructions].has_vnni:
        is_coarse = weight_format.startswith(_COARSE_FORMATS)
        return KernelChoice(instructions, 8 if is_coarse else 16, 16)
    # Whoever generates from unquantized weights wants their precision.
    return KernelChoice(instructions, 8, 8 if embeds else 16)


def _repays(plan: Plan) -> bool:
    needs, threads = plan.problem.needs, sum(worker.threads for worker in plan.workers)
    tokens = plan.problem.shape.tokens_to_compute - _TOKENS_TO_REPAY_PACKING * len(plan.workers)
    in_attention = needs.kv_per_token * plan.problem.shape.prompt / 2 * _SAVED_IN_ATTENTION
    saved = tokens * (needs.parameters * _SAVED_SECONDS + in_attention) / threads
    cost = _COMPILING_SECONDS if plan.problem.shape.requests <= _FEW_ROWS else _LOADING_SECONDS
    return needs.encodes_images or saved >= cost  # an image is thousands of patches, and few tokens
