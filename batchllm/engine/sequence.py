"""A sequence is a list of tokens and a count of how many of them the model has seen."""

from __future__ import annotations

import sys
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple


def packed(tokens: list[int]) -> bytes:
    """Bytes are quick to sort and to compare."""
    return array("q", tokens).tobytes()


class Block(NamedTuple):
    """Tokens that the model must take in one piece: an image, or a text to embed."""

    start: int
    end: int
    content: Any = None


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    max_length: int  # the most KV cells it can come to need
    blocks: tuple[Block, ...] = ()
    reader: Any = None  # takes the outputs; the scheduler never looks at it
    backtracks: bool = False  # it will try several continuations of `branch_point` tokens
    branch_point: int = 0  # 0 until it is known

    slot: int = -1
    reserved: int = 0  # the length that it has cells for
    computed: int = 0
    generated: int = 0
    rewound_to: int | None = None  # set while the cache holds tokens that it has dropped
    snapshot: Sequence | None = None  # a second slot, for a model that cannot rewind
    shared: int = 0  # how many of its first tokens another sequence computed
    cached: int = sys.maxsize  # the least of that, if it has started more than once
    common: int = 0  # with the prompt before it in the queue
    donor: Sequence | None = None  # set while those are not yet copied
    borrowers: list[Sequence] = field(default_factory=list)

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - self.generated

    def packed_prompt(self) -> bytes:
        return packed(self.tokens[: self.prompt_length])

    def extend(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.generated += len(tokens)

    def rewind(self, length: int) -> None:
        """Drop generated tokens. It must be extended again before it runs."""
        self.generated -= len(self.tokens) - length
        del self.tokens[length:]
        if length < (self.rewound_to or self.computed):
            self.rewound_to = length


class Run(NamedTuple):
    """The part of one sequence that goes into a batch."""

    sequence: Sequence
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def has_output(self) -> bool:
        """Only a sequence's last token gives one."""
        return self.end == len(self.sequence.tokens)
