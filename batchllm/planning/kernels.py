"""Whose arithmetic a CPU runs: ours or ggml's. The choice rests on facts, and never on a timing."""

from collections.abc import Iterator

from batchllm.planning.plan import Plan
from batchllm.sizing import MIB, KernelChoice, ModelNeeds

_INSTRUCTIONS = ("AVX512_VNNI", "AVX512", "AVX_VNNI", "AVX2", "NEON")  # the fastest first
# Without VNNI the inputs of an 8-bit product have 7 bits, which only such coarse weights drown out.
_COARSE_FORMATS = ("Q2_", "Q3_", "Q4_", "IQ", "MXFP4")
_TOKENS_TO_REPAY_PACKING = 256  # for each worker; both costs grow with the model
_SAVED_SECONDS = 5e-12  # of one thread, for each token and weight
# A job of a few rows is often a first try, so it must also repay compiling, which happens once.
_LOADING_SECONDS, _COMPILING_SECONDS, _FEW_ROWS = 0.25, 5, 16
_COMPILER_RAM = 384 * MIB


def kernel_options(plan: Plan) -> Iterator[tuple[KernelChoice | None, str]]:
    """For a plan with ggml's kernels: the choices from best to worst, each with its reason."""
    problem = plan.problem
    machine, needs = problem.machine, problem.needs
    instructions = best_instructions(machine.cpu.features)
    if problem.wishes.kernels == "ggml":
        why = "as `resources` asks"
    elif not instructions or machine.build.has_accelerator:
        why = "ours are not made for this machine"
    elif not _repays(plan):
        why = "the job is too small to repay ours"
    else:
        why = "ours would cost too much memory"
        if machine.ram.free >= _COMPILER_RAM:
            yield from _our_options(instructions, needs)
    yield None, f"ggml's kernels: {why}"


def _our_options(instructions: str, needs: ModelNeeds) -> Iterator[tuple[KernelChoice, str]]:
    ours, off = f"our kernels for {instructions}", "(`kernels: ggml` turns this off)"
    if instructions == "NEON":
        yield KernelChoice(instructions), f"{ours}: attention only, and ggml's products {off}"
        return
    choice = with_products(instructions, needs.weight_format, bool(needs.embedding_width))
    bits = choice.bits if needs.is_quantized else choice.float_bits
    yield choice, f"{ours}: {bits}-bit products and attention {off}"
    yield KernelChoice(instructions), f"{ours}: attention only, as packed weights do not fit {off}"


def best_instructions(features: frozenset[str]) -> str | None:
    return next((name for name in _INSTRUCTIONS if name in features), None)


def with_products(instructions: str, weight_format: str, embeds: bool) -> KernelChoice:
    """benchmarks/quality.py holds these widths to the quality gate."""
    if "VNNI" not in instructions:
        is_coarse = weight_format.startswith(_COARSE_FORMATS)
        return KernelChoice(instructions, 8 if is_coarse else 16, 16)
    # Whoever generates from unquantized weights wants their precision.
    return KernelChoice(instructions, 8, 8 if embeds else 16)


def _repays(plan: Plan) -> bool:
    needs, threads = plan.problem.needs, sum(worker.threads for worker in plan.workers)
    tokens = plan.problem.shape.tokens_to_compute - _TOKENS_TO_REPAY_PACKING * len(plan.workers)
    saved = tokens * needs.parameters * _SAVED_SECONDS / threads
    cost = _COMPILING_SECONDS if plan.problem.shape.requests <= _FEW_ROWS else _LOADING_SECONDS
    return needs.encodes_images or saved >= cost  # an image is thousands of patches, and few tokens
