"""Learn a model's reply format by rendering a turn with known thoughts and a known answer."""

import re
from collections.abc import Container
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from batchllm.engine.replies.format import MARKER, ReplyFormat, first_marker

THOUGHTS, ANSWER = "thought-text", "answer-text"
_ATOM = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)
_THINK = ReplyFormat("<think>", "\n</think>")
# For templates that show no thoughts in a turn, by a text that gives each away.
_KNOWN = {
    "[BEGIN FINAL RESPONSE]": ReplyFormat(  # Apriel
        "", "\n[BEGIN FINAL RESPONSE]\n", ending="[END FINAL RESPONSE]"
    ),
    "<response></response>": ReplyFormat(  # Granite 3.3
        "<think>", "</think><response>", ending="</response>"
    ),
    "<|START_RESPONSE|>": ReplyFormat(  # Command R7B and A
        "<|START_THINKING|>",
        "<|END_THINKING|><|START_RESPONSE|>",
        "<|START_RESPONSE|>",
        "<|END_RESPONSE|>",
    ),
    "<|channel|>analysis": ReplyFormat(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|channel|>final<|message|>",
    ),
    "<channel|>": ReplyFormat("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    "<|inner_prefix|>": ReplyFormat("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    "[THINK]": ReplyFormat("[THINK]", "[/THINK]"),  # Mistral
    "Here is my thought process:": ReplyFormat(  # Granite 3.2
        "Here is my thought process:", "\n\nHere is my response:"
    ),
    "You are MiMo": _THINK,
    "ai name=assistant": _THINK,  # MiniMax-M1
    "think>": _THINK,
}
_ABOUT_THOUGHTS = re.compile(r"think|thought|reason", re.IGNORECASE)
_TAG_NAME = re.compile(r"</?([\w:|]+)>")


class Renderings(NamedTuple):
    """What follows the user's text. Each is empty where the template fails."""

    prompt: str  # with the job's settings
    prompt_on: str  # with thinking switched on
    prompt_off: str
    turn: str  # with THOUGHTS and ANSWER
    plain_turn: str  # with ANSWER alone
    plain_turn_off: str


def learn_format(shown: Renderings, source: str, special_tokens: Container[str]) -> ReplyFormat:
    known = _from_the_table(source, shown.prompt_off)
    found = _from_a_turn(shown)
    if found and known and found.closer == known.closer:
        found = replace(found, ending=found.ending or known.ending)
    if found := found or known:
        return _with_the_opened_tag(found, shown.prompt)
    for hinted in (_KNOWN["[THINK]"], _THINK):
        if hinted.opening in special_tokens and hinted.closer in special_tokens:
            return replace(hinted, expected=False)
    direct = _before_the_answer(shown.plain_turn, shown.prompt)
    return ReplyFormat(direct=direct, expected=bool(direct))


def hints_at_thoughts(shown: Renderings) -> bool:
    """Whether the prompt ends in something like an opener."""
    return bool(_ABOUT_THOUGHTS.search(_last_marker(shown.prompt)))


def _from_a_turn(shown: Renderings) -> ReplyFormat | None:
    before, _, rest = shown.turn.partition(THOUGHTS)
    closing, has_answer, after = rest.partition(ANSWER)
    if not has_answer or not closing.strip():
        return None
    start = _common_start(before, shown.prompt_on)
    opening, plain_turn = before.removeprefix(start), shown.plain_turn
    if not opening.strip():  # the prompt opens the thoughts
        start, plain_turn = _common_start(before, shown.prompt_off), shown.plain_turn_off
        opening = before.removeprefix(start)
        if not start or not opening.strip():
            start, marker = before, _last_marker(shown.prompt_on)
            opening = marker + before.rpartition(marker)[2] if marker and marker in before else ""
    direct = _before_the_answer(plain_turn, start)
    found = ReplyFormat(opening, closing, "" if first_marker(closing) in direct else direct)
    # Only an answer that starts with a marker has one of its own at its end.
    return replace(found, ending=first_marker(after)) if found.header.strip() else found


def _from_the_table(source: str, prompt_off: str) -> ReplyFormat | None:
    found = next((known for sign, known in _KNOWN.items() if sign in source), None)
    names = [name for name in _TAG_NAME.findall(source) if _ABOUT_THOUGHTS.search(name)]
    if found in (None, _THINK) and names and "think" not in names:  # such as <thought>
        paired = [name for name in names if f"</{name}>" in source]
        found = ReplyFormat(f"<{paired[0]}>", f"\n</{paired[0]}>") if paired else None
    if found and not found.header and prompt_off.rstrip().endswith(found.closer):
        return replace(found, closing=found.closing + prompt_off.rpartition(found.closer)[2])
    return found


def _with_the_opened_tag(found: ReplyFormat, prompt: str) -> ReplyFormat:
    """A lower effort may have a tag of its own, and the model closes it with either."""
    opened = _last_marker(prompt)
    is_a_variant = opened.startswith(found.opening.strip()[:-1]) and opened not in found.opening
    if not is_a_variant or not found.closer.startswith("</"):
        return found
    closing = found.closing.replace(found.closer, f"</{opened[1:]}")
    return replace(found, opening=opened, closing=closing, other_closer=found.closer)


def _before_the_answer(turn: str, start: str) -> str:
    lead, has_answer, _ = turn.removeprefix(start).partition(ANSWER)
    return lead if has_answer and turn.startswith(start) and lead.strip() else ""


def _common_start(first: str, second: str) -> str:
    """In whole markers and words, as `<think>` and `</think>` share nothing that counts."""
    pairs = zip(_ATOM.findall(first), _ATOM.findall(second), strict=False)
    return "".join(atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _last_marker(text: str) -> str:
    """The marker in which a text ends, if any."""
    markers = MARKER.findall(text)
    return str(markers[-1]) if markers and text.rstrip().endswith(markers[-1]) else ""
