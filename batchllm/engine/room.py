"""How many tokens an answer may have, and how many of them may go to thoughts."""

from typing import NamedTuple

from batchllm.records import Settings

_FEWEST_FOR_THE_ANSWER, _MOST_FOR_THE_ANSWER = 32, 2048


class Room(NamedTuple):
    """In tokens after the prompt."""

    output: int  # thoughts and answer
    thoughts: int
    expected: int  # the cache that the plan allows for
    most: int  # the cache that it may come to use, with markers and thoughts that nobody expected

    def within(self, cells: int) -> "Room":
        lacking = max(0, self.most - cells)
        return self._replace(thoughts=max(0, self.thoughts - lacking), most=self.most - lacking)


def room_for(
    settings: Settings, free: int, markers: int, label: int | None, will_think: bool
) -> Room:
    """`free` is what the context leaves. `label` is the longest one's length, under `choices`."""
    output = min(settings.max_tokens, free)
    most = min(output + markers, free)
    if label:
        most, for_the_answer = max(most, markers + label), label
    else:
        at_least = min(_FEWEST_FOR_THE_ANSWER, (output + 1) // 2)
        for_the_answer = min(max(at_least, output // 4), _MOST_FOR_THE_ANSWER)

    thoughts = max(0, most - markers - for_the_answer)
    if settings.thinking is False:
        thoughts = 0
    elif settings.thinking_budget and settings.thinking_budget + (label or 1) <= most - markers:
        thoughts = settings.thinking_budget

    if label:
        expected = markers + label + (thoughts if will_think else 0)
    else:
        expected = most if will_think else output
    return Room(output, thoughts, expected, most)
