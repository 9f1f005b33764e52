"""The markers of an assistant's turn: `opening` thoughts `closing` answer `ending`."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

MARKER = re.compile(r"<[^<>\n]+>|\[[^\[\]\n]+\]")


class Phase(Enum):
    START = auto()  # the model may still open its thoughts
    THINKING = auto()
    GAP = auto()  # the thoughts are closed, and the answer has not begun
    ANSWERING = auto()


def squeezed(text: str) -> str:
    """Models and templates disagree about the whitespace in and around markers."""
    return "".join(text.split())


def first_marker(text: str) -> str:
    marker = MARKER.match(text.strip())
    return marker[0] if marker else text.strip().partition("\n")[0]


@dataclass(frozen=True)
class ReplyFormat:
    opening: str = ""  # empty if every turn starts with thoughts
    closing: str = ""  # empty if the model does not think
    direct: str = ""  # what stands before an answer that has no thoughts
    ending: str = ""
    other_closer: str = ""
    expected: bool = True  # False if only the vocabulary hints at thoughts

    @cached_property
    def closer(self) -> str:
        """The part of `closing` that ends the thoughts."""
        return first_marker(self.closing)

    @cached_property
    def header(self) -> str:
        """The rest of `closing`, which leads to the answer. It may be just whitespace."""
        return self.closing.partition(self.closer)[2] if self.closer else ""

    @cached_property
    def header_end(self) -> str:
        """Where a turn is a row of messages, as in gpt-oss, the marker that ends every header."""
        markers = MARKER.findall(self.header)
        last = markers[-1] if markers else ""
        ends_all = self.opening.endswith(last) and self.direct.endswith(last)
        return last if ends_all and markers.count(last) == 1 else ""

    def phase_after(self, prompt: str) -> Phase:
        """A template may open the thoughts for the model, or close them to switch thinking off."""
        tail = squeezed(prompt[-300:])
        leads = [self.direct, self.closing if self.header.strip() else ""]
        if any(lead and tail.endswith(squeezed(lead)) for lead in leads):
            return Phase.ANSWERING
        if not self.closing:
            return Phase.START if self.direct else Phase.ANSWERING
        # Some closers end the user's message too, and then the turn has not begun.
        if tail.endswith(squeezed(self.closer)) and not (
            self.direct and self.direct == self.header
        ):
            return Phase.GAP
        return Phase.THINKING if tail.endswith(squeezed(self.opening)) else Phase.START

    def lead_to_answer(self, phase: Phase) -> str:
        """What to write for the model, so that it answers next."""
        if phase is Phase.GAP:
            return self.header if self.header.strip() else ""
        return {Phase.START: self.direct, Phase.THINKING: self.closing}.get(phase, "")
