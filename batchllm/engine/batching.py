"""Which tokens of the running sequences go into the next batch."""

from batchllm.engine.sequence import Run, Sequence


def next_batch(ready: list[Sequence], batch_tokens: int, window: int) -> list[Run]:
    """Prefill and decode go in separate batches.

    llama.cpp attends to each sequence's own cells only if all runs are equally long.
    """
    prefilling = [s for s in ready if len(s.tokens) - s.computed > 1 or s.borrowers]
    if window == 0:
        return _for_a_recurrent_model(ready, prefilling, batch_tokens)
    if prefilling:
        return _packed(prefilling, batch_tokens, window)
    return _one_token_each(ready[:batch_tokens])


def _one_token_each(sequences: list[Sequence]) -> list[Run]:
    return [Run(sequence, sequence.computed, sequence.computed + 1) for sequence in sequences]


def _packed(sequences: list[Sequence], room: int, window: int) -> list[Run]:
    batch: list[Run] = []
    for sequence in sequences:
        run = _longest_run(sequence, room, window)
        if batch and run.length > room:
            continue
        batch.append(run)
        room -= run.length
        if room <= 0:
            break
    return batch


def _for_a_recurrent_model(
    ready: list[Sequence], prefilling: list[Sequence], batch_tokens: int
) -> list[Run]:
    """llama.cpp makes a pass over the weights for each distinct run length, so there is only one.

    What is left of the prompts at the end goes along with the decoding, a token at a time.
    """
    if at_a_block := [s for s in ready if any(b.start == s.computed for b in s.blocks)]:
        return _packed(at_a_block, batch_tokens, 0)
    runs = sorted((_longest_run(s, batch_tokens, 0) for s in prefilling), key=lambda r: -r.length)
    shapes = [(n, min(run.length, batch_tokens // n)) for n, run in enumerate(runs, start=1)]
    # Each run also reads and writes its whole state, which takes about as long as a token.
    count, length = max(shapes, key=lambda shape: shape[0] * (shape[1] - 1), default=(0, 0))
    if 2 * count * (length - 1) < len(ready):
        batch = _one_token_each(ready[:batch_tokens])
    else:
        least_left_over = [run for run in runs if run.length >= length][-count:]
        batch = [run._replace(end=run.start + length) for run in least_left_over]
    # A model with no attention layers also starts a new pass wherever the slots do not count up.
    return sorted(batch, key=lambda run: run.sequence.slot)


def _longest_run(sequence: Sequence, room: int, window: int) -> Run:
    start = sequence.computed
    end = min(len(sequence.tokens), start + room)
    if end >= window:
        # From there it cannot go back, so it must halt where another sequence branches off.
        end = min([end, *(max(other.shared, window - 1) for other in sequence.borrowers)])
    if sequence.snapshot and start < sequence.branch_point:
        end = min(end, sequence.branch_point)
    for block in sequence.blocks:
        if block.start == start:
            return Run(sequence, start, block.end)
        if start < block.start < end:
            end = block.start
    return Run(sequence, start, end)
