"""What `--gold` asks for: which step, or which field of its JSON, goes with which column."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from batchllm.arrow_rows import rows_of
from batchllm.errors import UnusableError, did_you_mean
from batchllm.inputs.headers import folded
from batchllm.job.choices import ChoicesFrom
from batchllm.job.tasks import Step
from batchllm.output.evaluation.cells import is_blank, unpacked
from batchllm.pipeline.selection import Selection
from batchllm.schemas import Schema, referred_to


@dataclass(frozen=True)
class Target:
    step: Step
    column: str  # the input column with the gold labels
    path: tuple[str, ...] = ()  # to a field of the answer
    is_json: bool = False
    is_set: bool = False
    choices: tuple[Any, ...] = ()  # empty if the answer is free, or each row has its own
    choices_column: str | None = None
    choices_reader: ChoicesFrom | None = None  # it reads a cell of that column
    is_list: bool = False  # a set, or a list whose order counts
    is_number: bool = False


def find_targets(selection: Selection, gold: Sequence[str]) -> tuple[list[Target], list[str]]:
    """With a note on each step that a bare column does not suit."""
    inputs = selection.carried.schema()
    targets, notes = [], []
    for text in gold:
        place, has_place, name = text.partition("=")
        if _spelled(text, inputs.names):  # a column's name may hold an equals sign
            has_place = ""
        column = _spelled(name if has_place else text, inputs.names)
        if not column:
            missing = name if has_place else text
            hint = did_you_mean(missing, inputs.names)
            raise UnusableError(f"--gold: there is no column '{missing}'.{hint}")
        holds_objects = isinstance(unpacked(_first_value(selection, inputs.field(column))), dict)
        if has_place:
            step, fields = _step_and_fields(selection.job.steps, place.strip())
            steps = [step]
        else:
            steps, fields = selection.job.steps, ""
        unsuited = []
        for step in steps:
            try:
                targets.append(_target(step, fields, column, holds_objects, inputs.names))
            except UnusableError as error:
                unsuited.append(str(error))
        if len(unsuited) == len(steps):
            raise UnusableError(f"--gold: {unsuited[-1]}")
        notes += [f"Left out, as {reason}" for reason in unsuited]
    return list({(t.step.name, t.path, t.column): t for t in targets}.values()), notes


def _spelled(name: str, known: Sequence[str]) -> str | None:
    if name in known:
        return name
    return next((each for each in known if folded(each) == folded(name)), None)


def _first_value(selection: Selection, column: pa.Field) -> Any:
    batches = selection.carried.tables(pa.schema([column]))
    rows = rows_of(pa.table({"value": values.drop_null()}) for _, (values,) in batches)
    return next((row["value"] for row in rows if not is_blank(row["value"])), None)


def _step_and_fields(steps: list[Step], place: str) -> tuple[Step, str]:
    first, _, rest = place.partition(".")
    if steps[0].name is None:
        # The answer may be called by its column's name, unless one of its fields has that name.
        is_a_column = first in ("", "output", "parsed") and first not in _Part.of(steps[0]).fields
        return steps[0], rest if is_a_column else place
    named = {str(step.name): step for step in steps}
    if first not in named:
        raise UnusableError(
            f"--gold: there is no step '{first}'.{did_you_mean(first, named)} "
            f"Write STEP=COLUMN or STEP.FIELD=COLUMN, with one of: {', '.join(named)}."
        )
    return named[first], rest


def _target(step: Step, fields: str, column: str, holds_objects: bool, inputs: list[str]) -> Target:
    who = f"the step '{step.name}'" if step.name else "this job"
    if not step.keys.kind.writes_text:
        raise UnusableError(f"{who} has `task: {step.keys.task}`, which gives no labels.")
    is_an_openai_file = not (step.name or step.prompt or step.constraint)
    if fields and is_an_openai_file:  # each line may have a schema of its own
        return Target(step, column, tuple(fields.split(".")), is_json=True)
    is_set = step.keys.multiple
    if step.keys.json_schema is None:
        if fields:
            raise UnusableError(f"{who} has no `json_schema`, and so no field '{fields}'.")
        choices = tuple(step.keys.choices or ())
        reader = step.choices_from
        if reader and reader.name in step.reads:  # an earlier step's list, which no cell holds
            reader = None
        listed_in = _spelled(reader.name, inputs) if reader else None
        return Target(step, column, (), is_set, is_set, choices, listed_in, reader, is_list=is_set)

    part, path = _Part.of(step), list[str]()
    while fields:
        # A field's own name may hold a full stop.
        first, _, rest = (fields, "", "") if fields in part.fields else fields.partition(".")
        name = _spelled(first, list(part.fields))
        if name is None and not part.has_free_fields:
            known = f"It has: {', '.join(part.fields)}." if part.fields else "It has none there."
            raise UnusableError(f"the answer of {who} has no field '{first}'. {known}")
        path.append(name or first)
        part, fields = part.field(path[-1]), rest
    while part.fields and not holds_objects:
        names = list(part.fields)
        name = names[0] if len(names) == 1 else _spelled(column, names)
        if name is None or name in path[1:]:  # a schema may refer to itself
            example = ".".join(filter(None, [step.name, *path, names[0]]))
            raise UnusableError(
                f"the answers of {who} have several fields ({', '.join(names)}), and '{column}' "
                f"holds no JSON object. Name the field, as in: --gold '{example}={column}'"
            )
        path.append(name)
        part = part.field(name)
    is_set, is_list = part.is_a_set, "array" in part.types
    choices = (part.items if is_set else part).choices
    is_number = part.types in ({"integer"}, {"number"})
    return Target(
        step, column, tuple(path), True, is_set, choices, is_list=is_list, is_number=is_number
    )


class _Part:
    """A place in a JSON Schema, with all the alternatives that it allows."""

    def __init__(self, schemas: list[Any], root: Schema) -> None:
        self._root, self._followed = root, set[str]()
        self._options = [option for schema in schemas for option in self._alternatives(schema)]
        self.fields = dict.fromkeys(n for o in self._options for n in o.get("properties", {}))

    @staticmethod
    def of(step: Step) -> "_Part":
        root = (
            json.loads(step.constraint.source) if step.constraint and step.answers_in_json else {}
        )
        return _Part([root], root)

    def _alternatives(self, schema: Any) -> Iterator[Schema]:
        if not isinstance(schema, dict):
            yield {}
        elif reference := schema.get("$ref"):
            if reference not in self._followed:
                self._followed.add(reference)
                yield from self._alternatives(referred_to(schema, self._root))
        else:
            options = [o for key in ("anyOf", "oneOf", "allOf") for o in schema.get(key, [])]
            if not options or schema.keys() & {"properties", "items", "enum"}:
                yield schema
            for option in options:
                yield from self._alternatives(option)

    @property
    def has_free_fields(self) -> bool:
        objects = [option for option in self._options if not option or "object" in _types(option)]
        return any(o.get("additionalProperties", "properties" not in o) for o in objects)

    def field(self, name: str) -> "_Part":
        listed = [option.get("properties", {}) for option in self._options]
        return _Part([each[name] for each in listed if name in each] or [{}], self._root)

    @property
    def items(self) -> "_Part":
        arrays = [option for option in self._options if "array" in _types(option)]
        return _Part([option.get("items") for option in arrays], self._root)

    @property
    def types(self) -> set[str]:
        return {name for option in self._options for name in _types(option)} - {"null"}

    @property
    def is_a_set(self) -> bool:
        """A list of names or codes. In one of measurements or objects, the order counts."""
        if self.types != {"array"} or any("prefixItems" in option for option in self._options):
            return False
        items = self.items
        if items.types & {"array", "object", "boolean"}:
            return False
        is_unique = any(option.get("uniqueItems") for option in self._options)
        return is_unique or bool(items.choices) or items.types == {"string"}

    @property
    def choices(self) -> tuple[Any, ...]:
        found: list[Any] = []
        for option in self._options:
            if "enum" in option or "const" in option:
                found += option.get("enum", [option.get("const")])
            elif (types := _types(option)) and types <= {"boolean", "null"}:
                found += [True, False] if "boolean" in types else []
                found += [None] if "null" in types else []
            else:
                return ()
        return () if any(isinstance(value, dict | list) for value in found) else tuple(found)


def _types(schema: Schema) -> set[str]:
    implied = ["object"] if "properties" in schema else ["array"] if "items" in schema else []
    declared = schema.get("type", implied)
    return {declared} if isinstance(declared, str) else set(declared)
