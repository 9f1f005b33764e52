"""A plan's reasons, warnings and refusals, in words."""

from collections.abc import Iterator
from dataclasses import replace

from batchllm.errors import ResourceError
from batchllm.planning import footprint
from batchllm.planning.fitting import usable
from batchllm.planning.layouts import CPU_BATCH, CPU_SLOTS, GPU_BATCH, WorkerLayout
from batchllm.planning.plan import Problem
from batchllm.sizing import GIB, SCAN_THREADS, Gpu, WorkerPlan, size_text


def reasons_for(problem: Problem, layout: WorkerLayout, workers: list[WorkerPlan]) -> Iterator[str]:
    def counted(values: list[int], noun: str) -> str:
        low, high = min(values), max(values)
        return f"{low:,}{f' to {high:,}' * (low != high)} {noun}{'s' * (high != 1)}"

    wishes, shape, asked = problem.wishes, problem.shape, "as `resources` asks"
    on_gpu = bool(workers[0].gpus)
    why = asked if wishes.device != "auto" else "a GPU is usable" if on_gpu else "no GPU is visible"
    yield f"{'GPU' if on_gpu else 'CPU'}: {why}"
    yield f"{counted([len(workers)], 'worker')}: {asked if wishes.workers else layout.reason}"
    why = asked if wishes.threads else problem.machine.cpu.reason
    if on_gpu and not wishes.threads and not layout.warning:
        why = f"up to {SCAN_THREADS} pick each GPU worker's tokens ({why})"
    yield f"{counted([sum(worker.threads for worker in workers)], 'thread')}: {why}"

    slots = [worker.slots for worker in workers]
    if slots != [worker.slots for worker in layout.workers] or problem.slot_cap:
        why = "memory allows no more" + ("" if on_gpu else f" ({problem.machine.ram.reason})")
    elif wishes.slots:
        why = asked
    elif sum(worker.all_slots for worker in workers) >= shape.requests * shape.sequences:
        why = "the job has no more rows"
    elif on_gpu:
        why = "the most that llama.cpp allows"
    elif max(slots) < CPU_SLOTS and problem.needs.state_per_slot:
        why = f"each has a state of {size_text(problem.needs.state_per_slot)}, so more gain little"
    else:
        why = "more would be no faster on a CPU"
    each = "a worker"
    if any(worker.contexts > 1 for worker in workers):
        each = "a context"
        contexts = counted([worker.contexts for worker in workers], "context")
        yield f"{contexts} a worker: they share the weights, and one computes while Python reads"
    yield f"{counted(slots, 'slot')} {each}: {why}"
    yield (
        f"{counted([worker.kv_tokens for worker in workers], 'KV cell')} {each}: the longest row "
        f"takes {shape.longest:,} and a typical one adds up to {shape.fresh + shape.output:,.0f}"
    )
    if workers[0].max_shared is not None:
        yield "a small cache for the sliding-window layers: the rows are long, and share little"
    if shape.has_outliers:
        yield "a second pass for the longest rows: room for them would slow down all the others"
    batches = [worker.batch_tokens for worker in workers]
    why = "large batches suit a GPU" if on_gpu else "larger ones are no faster on a CPU"
    if workers[0].experts_in_ram:
        why = "each one must repay copying the experts"
    elif min(batches) > (GPU_BATCH if on_gpu else CPU_BATCH):
        why = "the largest text or image must fit in one"
    elif not on_gpu and max(batches) < CPU_BATCH:
        why = "larger ones would cost slots"
    yield f"{counted(batches, 'token')} a batch: {why}"


def oversubscription(problem: Problem, gpus: list[Gpu], workers: list[WorkerPlan]) -> Iterator[str]:
    cpu, wishes = problem.machine.cpu, problem.wishes
    if (threads := sum(worker.threads for worker in workers)) > cpu.threads:
        yield (
            f"`resources` asks for {threads} threads in all, but this machine allows {cpu.threads} "
            f"({cpu.reason}). That can be many times slower; remove `threads` and `workers`."
        )
    idle = len(set(gpus) - {gpu for worker in workers for gpu in worker.gpus})
    if idle and len(workers) == cpu.threads and not wishes.workers:
        yield f"{idle} of the GPUs stay idle, as each worker needs a core ({cpu.reason})."
    if wishes.gpus and wishes.gpus > len(gpus) > 0:
        yield f"`resources` asks for {wishes.gpus} GPUs, but this machine allows {len(gpus)}."
    if wishes.slots and not problem.slot_cap:
        fewest = min(worker.kv_tokens for worker in workers)
        shape = problem.shape
        if fewest < footprint.cells_for(shape, wishes.slots, shape.longest):
            possible = range(wishes.slots, 0, -1)
            fit = next(
                n for n in possible if footprint.cells_for(shape, n, shape.longest) <= fewest
            )
            yield f"`resources` asks for {wishes.slots} slots, but memory allows about {fit}."


def refusal(problem: Problem, gpus: list[Gpu], layouts: Iterator[WorkerLayout]) -> ResourceError:
    needs, shape, ram = problem.needs, problem.shape, problem.machine.ram
    cells = footprint.cells_for(shape, 1, shape.longest)
    shortfalls = []
    for layout in filter(lambda layout: layout.workers, layouts):
        slots = problem.wishes.slots or 1
        workers = [replace(worker, slots=slots, kv_tokens=cells) for worker in layout.workers]
        over = {"RAM": footprint.total_ram(needs, workers) - usable(ram.free)}
        vram = footprint.total_vram(needs, workers).items()
        over["VRAM"] = sum(max(0, size - usable(gpu.free)) for gpu, size in vram)
        shortfalls.append({kind: size for kind, size in over.items() if size > 0})
    least = min(shortfalls, key=lambda over: sum(over.values()), default={})
    missing = sum(least.values())
    cache = needs.kv_per_token * cells
    fixes = []
    if missing < needs.file_size:
        fixes.append(f"a model or quantization of at most {size_text(needs.file_size - missing)}")
    if missing < cache:
        tokens = (cache - missing) // needs.kv_per_token
        fixes.append(f"rows of at most {tokens:,} tokens, with `max_tokens`")
    if problem.wishes.workers or problem.wishes.slots:
        fixes.append("fewer `workers` or `slots`")
    if gpus and "RAM" not in least:
        fixes.append("`device: cpu`")
    free = "".join(f", {size_text(gpu.free)} on {gpu.description}" for gpu in gpus)
    short = " and ".join(f"{size / GIB:.2f} GiB of {kind}" for kind, size in least.items())
    return ResourceError(
        f"The model does not fit: it is {short} short. Its weights take "
        f"{size_text(needs.file_size)} and the longest row's cache {size_text(cache)}. "
        f"Free: {size_text(ram.free)} of RAM ({ram.reason}){free}. "
        f"What would fit: {'; or '.join([*fixes, 'this job with that much more memory'])}."
    )
