"""Validate a spec's raw values, and word each mistake with its file, line and key."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from batchllm.errors import SpecError, did_you_mean
from batchllm.job import spec
from batchllm.job.input_spec import InputSpec
from batchllm.job.machine_spec import Resources, Slurm
from batchllm.job.section import Section
from batchllm.job.yaml_source import Text

Location = tuple[str | int, ...]

_SECTIONS: dict[str, type[Section]] = {
    "models": spec.ModelSpec,
    "model": spec.ModelSpec,
    "inputs": InputSpec,
    "examples": InputSpec,
    "steps": spec.StepSpec,
    "resources": Resources,
    "slurm": Slurm,
    "penalties": spec.Penalties,
}
# What other tools call our keys.
_ELSEWHERE = {
    "repeat_penalty": "penalties: {repeat: ...}",
    "repetition_penalty": "penalties: {repeat: ...}",
    "presence_penalty": "penalties: {presence: ...}",
    "frequency_penalty": "penalties: {frequency: ...}",
    "n": "samples",
    "num_predict": "max_tokens",
    "n_predict": "max_tokens",
    "schema": "json_schema",
    "labels": "choices",
    **dict.fromkeys(("enable_thinking", "think", "reasoning", "thinking_budget"), "thinking"),
    **{key: f"resources: {{{key}: ...}}" for key in Resources.model_fields},
}
_INTERNAL = ("folder", "files", "table", "wants_text", "variable", "definitions", "read_from")


@dataclass
class Mistakes:
    raw: dict[str, Any]
    name: str
    found: list[str] = field(default_factory=list)
    rejected: set[Location] = field(default_factory=set)

    def add(self, location: Location, message: str) -> None:
        node, label = self.raw, self.name
        for part in location:
            if isinstance(node, dict) and part in node:
                key = next(key for key in node if key == part)
                label, node = key.place.label if isinstance(key, Text) else label, node[part]
            elif isinstance(node, list) and isinstance(part, int) and part < len(node):
                node = node[part]
                first = next(iter(node), None) if isinstance(node, dict) else node
                label = first.place.label if isinstance(first, Text) else label
        dotted = ".".join(map(str, location))
        self.found.append(f"{label}: {dotted}: {message}" if location else f"{label}: {message}")

    def touches(self, key: str) -> bool:
        """Whether a mistake under this top-level key is already reported."""
        return any(location[0] == key for location in self.rejected)

    def raise_any(self) -> None:
        if self.found:
            raise SpecError(*dict.fromkeys(self.found))

    def validated(self) -> spec.Spec:
        """The spec without its faulty keys, so that the later checks can report theirs too."""
        raw, first_pass = self.raw, True
        while True:
            try:
                return spec.Spec.model_validate(raw)
            except ValidationError as failure:
                errors = failure.errors()
            for error in errors if first_pass else []:
                self.add(_as_written(error["loc"]), _wording(error))
            self.rejected |= {error["loc"] for error in errors}
            faulty = {_as_written(error["loc"])[0] for error in errors}
            faulty |= {error["loc"][0] for error in errors}
            raw, first_pass = {key: raw[key] for key in raw if key not in faulty}, False


def _as_written(location: Location) -> Location:
    type_names = ("str", "bool", "[key]", "[rows]", "[file]")
    parts = [part for part in location if part not in type_names]
    return tuple("choices" if part == "definitions" else part for part in parts)


def _wording(error: Any) -> str:
    kind, location, value = error["type"], error["loc"], error["input"]
    if kind == "extra_forbidden":
        parents = [part for part in location[:-1] if part in _SECTIONS]
        section = _SECTIONS[parents[-1]] if parents else spec.Spec
        if location[-1] in _ELSEWHERE:
            return f"unknown key. Write `{_ELSEWHERE[location[-1]]}`."
        known = [key for key in section.model_fields if key not in _INTERNAL]
        suggestion = did_you_mean(str(location[-1]), known)
        return f"unknown key.{suggestion or ' The keys are: ' + ', '.join(known) + '.'}"
    if kind == "missing" and location[0] == "inputs":
        return "this key is required. (From Python, pass rows as pyarrow.Table.from_pylist(rows).)"
    if kind in ("missing", "dict_type") and "examples" in location:
        return "expected a file's name, or rows such as `- {text: Late again, answer: delivery}`."
    if kind == "missing":
        return "this key is required."
    if kind == "model_type":
        return "expected `key: value` lines here."
    if kind == "string_type" and isinstance(value, dict) and location[-1] in spec.TEMPLATE_KEYS:
        return "expected text, or {file: PATH}. Put text in quotes if it starts with a bracket."
    if kind == "string_type" and isinstance(value, dict) and location[-2:-1] == ("choices",):
        return "expected a label. For definitions, write `label: text` lines with no dashes."
    if kind == "string_type" and isinstance(value, dict | list):
        return "expected text. Put it in quotes if it holds a colon or starts with a bracket."
    if kind == "too_short" and location[-1] == "choices":
        return "list at least two, as in `choices: [yes, no]`."
    message = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    message = message.partition(", unable to")[0]
    shown = f", not '{value[:60]}'" if isinstance(value, str) and kind != "value_error" else ""
    return f"{message}{shown}."
