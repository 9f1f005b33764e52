"""Which tokens a constraint allows next, and which it forces, from llguidance."""

from __future__ import annotations

import json
import re

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from batchllm.errors import RowError
from batchllm.records import Constraint
from batchllm.schemas import describe, validator_for

Indices = NDArray[np.intp]

# A surrogate pair is one escape, and its first half alone is the start of one.
_ESCAPE = re.compile(
    rb"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|u(?![dD][89a-fA-F])\w{4}|[^u])"
    rb"|(?P<unfinished>\\(?:u[dD][89abAB][\da-fA-F]{2}(?:\\(?:u[\da-fA-F]{0,3})?)?"
    rb"|u[\da-fA-F]{0,3})?\Z)"
)


class CompiledConstraint:
    def __init__(self, constraint: Constraint, tokenizer: LLTokenizer) -> None:
        self.kind, self.tokenizer = constraint.kind, tokenizer
        self._pattern = _checked(LLMatcher(tokenizer, constraint.grammar, log_level=0))
        self._validator = validator_for(constraint.source) if self.kind == "json_schema" else None
        # A used matcher has its lexer's tables built, so it is reset and not thrown away.
        self.idle: list[LLMatcher] = []

    def guide(self) -> Guide:
        matcher = self.idle.pop() if self.idle else self._pattern.deep_copy()
        return (_JsonGuide if self._validator else Guide)(self, matcher)

    def problem_with(self, answer: str) -> str | None:
        """A grammar cannot enforce every keyword of a schema."""
        try:
            if self._validator:
                self._validator.validate(json.loads(answer))
        except (ValueError, RecursionError) as error:
            return describe(error)
        return None


def _checked(matcher: LLMatcher) -> LLMatcher:
    if matcher.is_error():
        raise RowError("constraint", f"the constraint failed: {matcher.get_error()[:300]}")
    return matcher


class Guide:
    """One answer's way through a constraint."""

    def __init__(self, compiled: CompiledConstraint, matcher: LLMatcher) -> None:
        self._compiled, self._matcher = compiled, matcher
        self._mask = b""

    @property
    def is_in_an_escape(self) -> bool:
        return False

    def prepare(self) -> None:
        """Do the costly part of `allowed` now."""
        self._mask = self._mask or self._matcher.compute_bitmask()

    def allowed(self) -> Indices:
        self.prepare()
        mask = np.frombuffer(self._mask, np.uint8)
        _checked(self._matcher)
        return np.flatnonzero(np.unpackbits(mask, bitorder="little").view(bool))

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def take(self, token: int) -> None:
        self._consume([token])

    def take_forced(self) -> list[int]:
        forced = self._matcher.compute_ff_tokens()
        self._consume(forced)
        return forced

    def can_end(self) -> bool:
        return self._matcher.is_accepting()

    def must_end(self) -> bool:
        return self._matcher.is_stopped()

    def release(self) -> None:
        if self._matcher.reset():
            self._compiled.idle.append(self._matcher)

    def _consume(self, tokens: list[int]) -> None:
        self._mask = b""
        if tokens and not self._matcher.consume_tokens(tokens):
            _checked(self._matcher)


class _JsonGuide(Guide):
    r"""Holds back an escape until it is whole, and shows the matcher its usual spelling.

    llguidance refuses `\/`, and `\u00fc` under a `pattern`. By then the model has written the
    backslash, and would be forced on to another character.
    """

    _held = b""
    _is_handed_over = False  # the matcher is inside an escape, and leads the model out of it

    @property
    def is_in_an_escape(self) -> bool:
        return bool(self._held)

    def allowed(self) -> Indices:
        if self._held:  # the model does not go on with a valid escape
            held, self._held, self._is_handed_over = self._held, b"", True
            self._consume_text(held)
        return super().allowed()

    def allows(self, token: int) -> bool:
        if not self._may_hold_an_escape(token):
            return super().allows(token)
        text, unfinished = self._respelled(token)
        if self._held and text != self._held + self._piece(token):
            return True  # `take` fails the row if the schema forbids the character
        return self._allows_text(text + unfinished[:1])

    def take(self, token: int) -> None:
        if not self._may_hold_an_escape(token):
            self._is_handed_over = False
            return super().take(token)
        text, self._held = self._respelled(token)
        return self._consume_text(text)

    def take_forced(self) -> list[int]:
        forced = [] if self._held else super().take_forced()
        self._is_handed_over |= bool(forced) and self._piece(forced[-1]).endswith(b"\\")
        return forced

    def _piece(self, token: int) -> bytes:
        return self._compiled.tokenizer.decode_bytes([token])

    def _may_hold_an_escape(self, token: int) -> bool:
        return not self._is_handed_over and (bool(self._held) or b"\\" in self._piece(token))

    def _respelled(self, token: int) -> tuple[bytes, bytes]:
        """The text for the matcher, and the unfinished escape after it."""
        unfinished = b""

        def usual(escape: re.Match[bytes]) -> bytes:
            nonlocal unfinished
            if escape["unfinished"]:
                unfinished = escape[0]
                return b""
            if escape[0].lower() == rb"\u007f":  # llguidance takes it only so
                return escape[0]
            try:
                return json.dumps(json.loads(b'"%b"' % escape[0]), ensure_ascii=False)[
                    1:-1
                ].encode()
            except ValueError:
                return escape[0]

        return _ESCAPE.sub(usual, self._held + self._piece(token)), unfinished

    def _allows_text(self, text: bytes) -> bool:
        tokens = self._compiled.tokenizer.tokenize_bytes(text)
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def _consume_text(self, text: bytes) -> None:
        if not self._allows_text(text):
            shown = text.decode(errors="replace")
            raise RowError("schema", f"the model wrote {shown!r} where the schema forbids it")
        self._consume(self._compiled.tokenizer.tokenize_bytes(text))
