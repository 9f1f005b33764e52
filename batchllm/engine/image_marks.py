"""Numbered marks that keep the places of a request's images through cuts and the chat template."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from batchllm.engine.llama.chat_template import Message
from batchllm.engine.llama.vision import Picture
from batchllm.errors import RowError
from batchllm.records import Place, Span

_MARK = "\ud801"  # a lone surrogate, which no valid text holds


def marked(
    messages: list[Message], spans: tuple[Span, ...] | None, pictures: list[Picture]
) -> tuple[list[Message], tuple[Span, ...] | None]:
    """The spans leave the marks out, so that no cut takes an image away."""
    if not pictures:
        return messages, spans
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    usual = Place(questions[-1] if questions else len(messages) - 1, 0)
    marks: dict[int, dict[int, str]] = defaultdict(lambda: defaultdict(str))  # by message, offset
    for number, picture in enumerate(pictures):
        index, offset = picture.image.place or usual
        marks[index][offset] += f"{_MARK}{number}{_MARK}"
    messages = list(messages)
    for index, own in marks.items():
        text = messages[index]["content"]
        stretches = pairwise([*sorted({0, *own}), len(text)])
        content = "".join(own.get(start, "") + text[start:end] for start, end in stretches)
        messages[index] = {**messages[index], "content": content}
    if spans is None:
        return messages, None
    return messages, tuple(p for span in spans for p in _around(span, marks.get(span.message, {})))


def _around(span: Span, marks: dict[int, str]) -> Iterator[Span]:
    """The span's pieces between the marks, where they are in the marked text."""
    start, shift = span.start, 0
    for offset, mark in sorted(marks.items()):
        if offset >= span.end:
            break
        if offset > start:
            yield span._replace(start=start + shift, end=offset + shift)
            start = offset
        shift += len(mark)
    yield span._replace(start=start + shift, end=span.end + shift)


def split(text: str, pictures: list[Picture]) -> tuple[str, list[tuple[Picture, str]]]:
    """A prompt's first text, and each picture with the text after it."""
    if not pictures:
        return text, []
    first, *rest = text.split(_MARK)
    numbers, texts = rest[0::2], rest[1::2]
    if len(rest) % 2 or set(numbers) != set(map(str, range(len(pictures)))):
        raise RowError(
            "image", "the model's chat template leaves an image out; move it to a user's message"
        )
    return first, [(pictures[int(n)], after) for n, after in zip(numbers, texts, strict=True)]
