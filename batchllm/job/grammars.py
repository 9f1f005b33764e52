"""The kinds of constraint: choices with their spellings, and the rest as grammars."""

import json
import re
from collections import Counter
from functools import lru_cache
from typing import Any

from batchllm.records import Constraint

KINDS = ("choices", "json_schema", "regex", "grammar")


def constraint_from(kind: Any, value: Any) -> Constraint:
    """Raises ValueError if it does not compile."""
    return _compile(
        kind, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    )


def constraint_for_labels(labels: list[str], multiple: bool) -> Constraint:
    return constraint_from("multiple" if multiple else "choices", labels)


@lru_cache(maxsize=256)
def _compile(kind: Any, source: str) -> Constraint:
    if kind == "choices":
        choices = _labels(source)
        return Constraint(kind, source, "", choices, tuple(_spellings(choices).items()))

    from llguidance import grammar_from

    from batchllm.job.json_grammar import json_grammar

    if kind == "multiple":
        # In any order: held to ours, a model that starts with the last label could add no other.
        labels = _labels(source)
        schema = {"type": "array", "items": {"enum": labels}, "uniqueItems": True}
        return Constraint(kind, source, _validated(json_grammar(json.dumps(schema))))
    grammar = json_grammar(source) if kind == "json_schema" else grammar_from(kind, source)
    return Constraint(kind, source, _validated(grammar))


def _labels(source: str) -> tuple[str, ...]:
    labels = tuple(json.loads(source))
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise ValueError(f"'{repeated[0]}' is listed twice")
    return labels


def _validated(grammar: str) -> str:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        raise ValueError(re.sub(r"\s+", " ", messages[0]).strip()[:400])
    return grammar


def _spellings(choices: tuple[str, ...]) -> dict[str, int]:
    """Offer every choice in each letter case that any choice has.

    Models like to start with a capital, so a lone capitalised choice would win nearly every row.
    """
    styles = list(dict.fromkeys(_style(c) for c in choices if c[0].lower() != c[0].upper()))
    spellings = {choice: index for index, choice in enumerate(choices)}
    for style in styles:
        for index, choice in enumerate(choices):
            if _style(choice) is not style:
                spellings.setdefault(style(choice), index)
    return spellings


def _style(choice: str) -> Any:
    if choice.isupper() and len(choice) > 1:
        return str.upper
    return str.capitalize if choice[0].isupper() else str.lower
