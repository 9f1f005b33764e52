"""Estimate a job's token counts from a sample of its requests."""

from statistics import fmean, median

from batchllm.engine.intake import Intake
from batchllm.engine.prefix_cache import common_length
from batchllm.engine.sequence import packed
from batchllm.records import Request
from batchllm.sizing import JobShape, Sample


def estimate_shape(intake: Intake, sample: Sample, context_tokens: int) -> JobShape:
    prompts, fresh, outputs, sequences, shared = [], [], [], [], []
    longest = largest_block = headroom = 1
    first = None
    complete = not sample.longest
    for window in [*sample.windows, sample.longest]:
        previous = b""
        for index, request in enumerate(window):
            outline = intake.outline(request)
            if outline is None:
                continue
            prompt, room, count = outline
            length, tokens = len(prompt.tokens), packed(prompt.tokens)
            longest = max(longest, length + room)
            headroom = max(headroom, room + length - _bytes(request) // 8)
            largest_block = max(largest_block, prompt.largest_block)
            first = first or tokens
            shared.append(common_length(first, tokens))
            # A window's first request only shows what the second can share.
            if window is not sample.longest and (index or complete):
                whole = prompt.blocks and prompt.blocks[-1].end == length
                prompts.append(length)
                fresh.append(length if whole else max(1, length - common_length(previous, tokens)))
                outputs.append(room)
                sequences.append(count)
            previous = tokens
    if not prompts:
        return JobShape(sample.requests, 1, 1, 1, longest, context_tokens)
    # A token is at least a byte long.
    ceiling = longest if complete else max(map(_bytes, sample.longest)) + headroom
    return JobShape(
        requests=sample.requests,
        prompt=fmean(prompts),
        fresh=fmean(fresh),
        output=fmean(outputs),
        longest=longest,
        ceiling=min(context_tokens, max(longest, ceiling)),
        usual=int(median(prompts) + median(outputs)) * 2,
        shared_by_all=min(shared),
        sequences=fmean(sequences),
        largest_block=largest_block,
    )


def _bytes(request: Request) -> int:
    return len(request.messages.encode())
