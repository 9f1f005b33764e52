"""Which tokens a constraint allows next, and which it forces, from llguidance."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from batchllm.errors import RowError
from batchllm.records import Constraint

Indices = NDArray[np.intp]


class Guide(Protocol):
    """One answer's way through a constraint."""

    def prepare(self) -> None:
        """Do the costly part of `allowed` now."""

    def allowed(self) -> Indices: ...
    def allows(self, token: int) -> bool: ...
    def take(self, token: int) -> None: ...
    def take_forced(self) -> list[int]: ...
    def can_end(self) -> bool: ...
    def must_end(self) -> bool: ...
    def outcomes(self) -> Indices | None:
        """Under `choices`, a number for each allowed token, equal if they leave the same open."""

    def release(self) -> None: ...


class CompiledConstraint:
    def __init__(self, constraint: Constraint, tokenizer: LLTokenizer) -> None:
        self.constraint, self.tokenizer = constraint, tokenizer
        self._pattern = _checked(LLMatcher(tokenizer, constraint.grammar, log_level=0))
        # A used matcher has its lexer's tables built, so it is reset and not thrown away.
        self.idle: list[LLMatcher] = []
        self.spellings = dict(constraint.spellings)
        self._root = _ChoiceState(self, (), list(constraint.spellings))

    def guide(self) -> Guide:
        return _ChoiceGuide(self._root) if self.constraint.choices else self.grammar_guide()

    def grammar_guide(self) -> _GrammarGuide:
        return _GrammarGuide(self, self.idle.pop() if self.idle else self._pattern.deep_copy())


def _checked(matcher: LLMatcher) -> LLMatcher:
    if matcher.is_error():
        raise RowError("constraint", f"the constraint failed: {matcher.get_error()[:300]}")
    return matcher


class _GrammarGuide:
    def __init__(self, compiled: CompiledConstraint, matcher: LLMatcher) -> None:
        self._compiled, self._matcher = compiled, matcher
        self._mask = b""

    def prepare(self) -> None:
        self._mask = self._mask or self._matcher.compute_bitmask()

    def allowed(self) -> Indices:
        self.prepare()
        mask = np.frombuffer(self._mask, np.uint8)
        _checked(self._matcher)
        return np.flatnonzero(np.unpackbits(mask, bitorder="little").view(bool))

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def take(self, token: int) -> None:
        self._mask = b""
        if not self._matcher.consume_token(token):
            _checked(self._matcher)

    def take_forced(self) -> list[int]:
        self._mask = b""
        forced = self._matcher.compute_ff_tokens()
        if forced and not self._matcher.consume_tokens(forced):
            _checked(self._matcher)
        return forced

    def can_end(self) -> bool:
        return self._matcher.is_accepting()

    def must_end(self) -> bool:
        return self._matcher.is_stopped()

    def outcomes(self) -> None:
        return None

    def release(self) -> None:
        if self._matcher.reset():
            self._compiled.idle.append(self._matcher)


@dataclass
class _ChoiceState:
    """The state after some tokens. Every row walks the same few, so each is worked out once."""

    compiled: CompiledConstraint
    tokens: tuple[int, ...]
    spellings: list[tuple[str, int]]  # those that the parent state left open
    following: dict[int, _ChoiceState] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.text = self.compiled.tokenizer.decode_bytes(list(self.tokens))
        self.spellings = [pair for pair in self.spellings if pair[0].encode().startswith(self.text)]
        self.can_end = any(text.encode() == self.text for text, _ in self.spellings)
        self.decided = len({choice for _, choice in self.spellings}) == 1

    def after(self, token: int) -> _ChoiceState:
        if token not in self.following:
            tokens = (*self.tokens, token)
            self.following[token] = _ChoiceState(self.compiled, tokens, self.spellings)
        return self.following[token]

    @cached_property
    def options(self) -> tuple[Indices, list[int]]:
        """The allowed tokens, and the forced ones."""
        guide = self.compiled.grammar_guide()
        for token in self.tokens:
            guide.take(token)
        allowed, forced = guide.allowed(), guide.take_forced()
        guide.release()
        if self.decided:
            rest = self.spellings[0][0].encode()[len(self.text) :]
            forced = self.compiled.tokenizer.tokenize_bytes(rest)
        return allowed, forced

    @cached_property
    def outcomes(self) -> Indices:
        pairs = sorted((text.encode(), choice) for text, choice in self.spellings)
        texts = [text for text, _ in pairs]
        numbers: dict[frozenset[int], int] = {}

        def number(token: int) -> int:
            text = self.text + self.compiled.tokenizer.decode_bytes([token])
            # No UTF-8 text has the byte FF. An end token matches nothing, and leaves the shortest.
            left_open = pairs[bisect_left(texts, text) : bisect_left(texts, text + b"\xff")]
            choices = frozenset(choice for _, choice in left_open or pairs[:1])
            return numbers.setdefault(choices, len(numbers))

        return np.array([number(token) for token in self.options[0].tolist()], np.intp)


class _ChoiceGuide:
    def __init__(self, state: _ChoiceState) -> None:
        self._state = state

    def prepare(self) -> None:
        pass

    def allowed(self) -> Indices:
        return self._state.options[0]

    def allows(self, token: int) -> bool:
        return token in self.allowed()

    def take(self, token: int) -> None:
        self._state = self._state.after(token)

    def take_forced(self) -> list[int]:
        forced = [] if self.must_end() else self._state.options[1]
        for token in forced:
            self.take(token)
        return forced

    def can_end(self) -> bool:
        return self._state.can_end

    def must_end(self) -> bool:
        return self._state.can_end and self._state.decided

    def outcomes(self) -> Indices:
        return self._state.outcomes

    def release(self) -> None:
        pass
