"""A request's messages to tokens. The row's text stays text, and is cut only when asked."""

import re
from collections.abc import Container
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any

from batchllm.engine import image_marks
from batchllm.engine.llama.chat_template import ChatTemplate, Message
from batchllm.engine.llama.model import Model
from batchllm.engine.llama.vision import Picture
from batchllm.engine.replies.format import Phase, ReplyFormat
from batchllm.engine.sequence import Block
from batchllm.records import Settings, Span

Spans = tuple[Span, ...] | None  # None if all the text is the row's
_MAX_CACHED_CHARACTERS, _CACHED_TEXTS = 20_000, 64
# Lone surrogates, which no valid text holds. The first two go into what must not be one token.
_BREAKER, _SPLITTER = "\ud800", "\ud803"
_LOOKS_LIKE_A_MARKER = re.compile(r"<[|｜].+>|<.+[|｜]>")
_PLAIN = ReplyFormat(expected=False)


@dataclass
class Prompt:
    tokens: list[int]
    blocks: tuple[Block, ...] = ()
    form: ReplyFormat = _PLAIN
    phase: Phase = Phase.ANSWERING  # where in its turn the model starts
    continues: bool = False  # the start of the answer is in the prompt

    @property
    def largest_block(self) -> int:
        """The most tokens that must go into one batch together."""
        sizes = (b.content.largest_block if b.content else b.end - b.start for b in self.blocks)
        return max(sizes, default=0)


class PromptEncoder:
    def __init__(
        self, model: Model, settings: Settings, today: datetime, written: str = ""
    ) -> None:
        """`written` is any other template that the text goes into."""
        self._vocabulary = vocabulary = model.vocabulary
        self._embed = not settings.kind.writes_text
        plain = settings.raw or self._embed
        self.template = None if plain else ChatTemplate(model, settings, today)
        self._form = form = self.template.format if self.template else _PLAIN
        markers = form.opening + form.closing + form.direct + form.ending
        # The most tokens that a turn's markers and the space around them take.
        self.marker_tokens = len(vocabulary.tokenize(markers, control=True)) + 4 if markers else 0
        written += self.template.source + self.template.sample if self.template else ""
        self._controls = vocabulary.control_tokens | {
            text: token
            for text, token in vocabulary.added_tokens.items()
            if _is_a_marker(text, f"{model.chat_template} {written} {markers}")
        }
        controls = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")
        # Templates look for these in earlier answers, to leave their thoughts out.
        pair = {form.opening.strip(), form.closer}
        self._thought_tags = pair if pair <= vocabulary.added_tokens.keys() else set()
        # Instructions and examples stand between the same control tokens in every prompt.
        self._tokenize_cached = lru_cache(maxsize=_CACHED_TEXTS)(self._tokenize)
        self._most_messages = _CACHED_TEXTS // 2

    def encode(self, messages: list[Message], spans: Spans, pictures: list[Picture]) -> Prompt:
        return self._encode(*image_marks.marked(messages, spans, pictures), pictures)

    def _encode(self, messages: list[Message], spans: Spans, pictures: list[Picture]) -> Prompt:
        if len(messages) > self._most_messages:  # or each example would push another one out
            self._most_messages = len(messages)
            self._tokenize_cached = lru_cache(len(messages) + _CACHED_TEXTS)(self._tokenize)
        safe = [self._defused(message, index, spans) for index, message in enumerate(messages)]
        if self._embed:
            tokens = self._framed(self._text_tokens(safe[-1]["content"]))
            return Prompt(tokens, (Block(0, len(tokens)),))
        if self.template:
            text, phase = self.template.render(safe)
        else:
            text, phase = safe[0]["content"], Phase.ANSWERING

        first, others = image_marks.split(text, pictures)
        tokens = self._with_one_bos(self._text_tokens(first))
        blocks = []
        for picture, following in others:
            blocks.append(Block(len(tokens), len(tokens) + picture.cells, picture))
            tokens += picture.stand_ins() + self._text_tokens(following)
        has_begun = messages[-1]["role"] == "assistant" and bool(messages[-1]["content"])
        continues = has_begun and phase is Phase.ANSWERING
        return Prompt(tokens, tuple(blocks), self._form, phase, continues)

    def encode_within(
        self, limit: int, messages: list[Message], spans: Spans, pictures: list[Picture]
    ) -> Prompt | None:
        """Cut the ends off the row's longest values until the prompt fits, if that can do it."""
        best = None
        messages, spans = image_marks.marked(messages, spans, pictures)
        lengths = [span.end - span.start for span in spans or () if span.may_be_cut]
        fits, too_long = 0, max(lengths, default=0)
        while too_long - fits > 1:
            length = min((fits + too_long) // 2, 2 * fits + 8 * limit)
            prompt = self._encode(*_cut(messages, spans or (), length), pictures)
            if len(prompt.tokens) <= limit:
                best, fits = prompt, length
            else:
                too_long = length
        return best

    def _defused(self, message: Message, index: int, spans: Spans) -> Message:
        own = None if spans is None else [span for span in spans if span.message == index]
        spared = self._thought_tags if message["role"] == "assistant" else ()
        return {
            key: self._defuse(value, own, spared) if key == "content" else self._defuse_all(value)
            for key, value in message.items()
        }

    def _defuse_all(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._defuse_all(key): self._defuse_all(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._defuse_all(item) for item in value]
        return self._defuse(value, None, ()) if isinstance(value, str) else value

    def _defuse(self, text: str, spans: list[Span] | None, spared: Container[str]) -> str:
        """Break each control token that the row's text has a part in."""
        parts, done, at = [], 0, 0
        while match := self._control.search(text, at):
            start, end = match.span()
            at = start + 1
            is_the_rows = spans is None or any(s.start < end and start < s.end for s in spans)
            if is_the_rows and match[0] not in spared:
                # An added token is matched in any text, so its halves are tokenized apart.
                is_added = match[0] in self._vocabulary.added_tokens
                parts += [text[done:at], _SPLITTER if is_added else _BREAKER]
                done = at
        return "".join([*parts, text[done:]])

    def _text_tokens(self, text: str) -> list[int]:
        """Tokenize from each control token to the next, which is how llama.cpp splits text too."""
        pieces = ["", *self._control.split(text)]
        controls, texts = pieces[0::2], pieces[1::2]
        tokens: list[int] = []
        for control, piece, following in zip(controls, texts, [*controls[1:], ""], strict=True):
            if self._controls.get(following) in self._vocabulary.strips_left:
                piece = piece.rstrip(" \t\n\r\f\v")
            if _BREAKER in piece or _SPLITTER in piece:
                first, *others = piece.replace(_BREAKER, "").split(_SPLITTER)
                tokens += self._tokenize(control) + self._vocabulary.tokenize(first)
                tokens += (t for other in others for t in self._vocabulary.tokenize_within(other))
            elif len(piece) <= _MAX_CACHED_CHARACTERS:
                tokens += self._tokenize_cached(control + piece)
            else:
                tokens += self._tokenize(control + piece)
        return tokens

    def _tokenize(self, text: str) -> list[int]:
        return self._vocabulary.tokenize(text, control=True)

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        bos = self._vocabulary.bos
        if self._vocabulary.adds_bos:
            tokens = [bos, *tokens]
        while tokens[:2] == [bos, bos]:
            del tokens[0]
        return tokens

    def _framed(self, tokens: list[int]) -> list[int]:
        """The job's author may have written the model's start or end token already."""
        before, after = self._vocabulary.frame
        if tokens[: len(before)] != before:
            tokens = before + tokens
        return tokens if not after or tokens[-len(after) :] == after else tokens + after


def _is_a_marker(added_token: str, templates: str) -> bool:
    """Most of a vocabulary's other added tokens are ordinary text, such as `<table>` or indents."""
    is_bracketed = len(added_token) > 2 and not added_token[0].isalnum() and added_token.strip()
    is_in_use = is_bracketed and any(map(str.isalpha, added_token)) and added_token in templates
    return bool(is_in_use or _LOOKS_LIKE_A_MARKER.fullmatch(added_token))


def _cut(
    messages: list[Message], spans: tuple[Span, ...], length: int
) -> tuple[list[Message], tuple[Span, ...]]:
    """Keep at most `length` characters of each span."""
    messages = [dict(message) for message in messages]
    removed = [0] * len(messages)
    kept = []
    for index, start, end, may_be_cut in spans:
        start, end = start - removed[index], end - removed[index]
        cut = min(end, start + length) if may_be_cut else end
        content = messages[index]["content"]
        messages[index]["content"] = content[:cut] + content[end:]
        removed[index] += end - cut
        kept.append(Span(index, start, cut, may_be_cut))
    return messages, tuple(kept)
