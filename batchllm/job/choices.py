"""Choices as the model is shown them, and a row's own under `choices_from`."""

from typing import Any

from batchllm.errors import RowError
from batchllm.job.jinja import expression_for
from batchllm.job.templates import Template
from batchllm.records import Row
from batchllm.texts import as_text, is_missing, parse_json, well_formed

Choices = dict[str, str]  # each label's definition, which may be empty
_ONE = "Answer with one of these labels:"
_SEVERAL = "Answer with a JSON list of all of these labels that apply, or with [] if none does:"
_FORMS = 'a list such as ["red", "blue"], or {"label": [...], "text": [...]}'


def listing(choices: Choices, multiple: bool) -> str:
    """Empty without definitions. It is part of the requests' keys, so its wording must stay."""
    if not any(choices.values()):
        return ""
    lines = (f"- {label}: {text}" if text else f"- {label}" for label, text in choices.items())
    return "\n".join([_SEVERAL if multiple else _ONE, *lines])


class ChoicesFrom(Template):
    """A template only so that its column is checked and followed like any other."""

    def __init__(self, name: str) -> None:
        super().__init__("{{ " + expression_for(name) + " }}")
        self.name = name

    def decoded(self, row: Row) -> Row:
        """A CSV file holds a list as JSON, and a prompt may want to loop over it."""
        cell = row.get(self.name)
        value = parse_json(cell) if isinstance(cell, str) else None
        return row | {self.name: value} if isinstance(value, list | dict) else row

    def read(self, row: Row, answers: Row) -> Choices:
        value = self.decoded(answers if self.name in answers else row).get(self.name)
        choices: Choices = {}
        for label, text in [] if is_missing(value) or value == "" else self._pairs(value):
            if isinstance(label, list | dict) or isinstance(text, list | dict):
                raise self._malformed()
            if _text(label):
                choices.setdefault(_text(label), _text(text))
        if not choices:
            raise RowError("missing value", f"'{self.name}' has no choices")
        return choices

    def _pairs(self, value: Any) -> list[tuple[Any, Any]]:
        if isinstance(value, list):
            return [self._pair(item) for item in value]
        if not isinstance(value, dict):
            raise self._malformed()
        labels, texts = value.get("label"), value.get("text")
        if isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts):
            return list(zip(labels, texts, strict=True))
        # In a Parquet file, a row with four choices has null for the fifth of another row.
        return [(label, text) for label, text in value.items() if not is_missing(text)]

    def _pair(self, item: Any) -> tuple[Any, Any]:
        if isinstance(item, dict) and "label" in item:
            return item["label"], item.get("text")
        return item, None

    def _malformed(self) -> RowError:
        return RowError("choices", f"'{self.name}' must hold the row's choices as {_FORMS}")


def _text(value: Any) -> str:
    return "" if is_missing(value) else well_formed(as_text(value).strip())
