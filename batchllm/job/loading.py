"""Load a job and check it whole, before anything heavy happens."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from jinja2 import TemplateSyntaxError

from batchllm.errors import did_you_mean
from batchllm.job import cells
from batchllm.job.choices import ChoicesFrom
from batchllm.job.column_check import OWN_PROMPT_COLUMNS, Checked, check_columns
from batchllm.job.conditions import ANSWER_VARIABLES, Condition
from batchllm.job.conflicts import conflicts
from batchllm.job.examples import with_examples
from batchllm.job.grammars import KINDS, constraint_for_labels, constraint_from
from batchllm.job.items import ITEM_VARIABLES, Each
from batchllm.job.layers import read_layers
from batchllm.job.mistakes import Location, Mistakes
from batchllm.job.spec import ModelSpec, PromptKeys, SamplingKeys, Spec, StepSpec
from batchllm.job.tasks import Job, Step, Task, settings_for
from batchllm.job.templates import Template
from batchllm.records import ANSWER_COLUMNS, Constraint

JobSource = str | os.PathLike[str] | Mapping[str, Any]
Parsed = TypeVar("Parsed", Template, Condition, Each)

_EXAMPLES = {
    "models": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    "inputs": "data/*.jsonl",
    "output": "results",
}
_ONLY_IN_STEPS = ["prompt", *KINDS, "scores", "each", "check"]
_ONLY_IN_STEPS += ["examples", "choices_from", "multiple"]
_SPACED_NAME = ' Write a column with spaces in its name as row["Like this"].'
_SYNTAX_HINTS = {
    "expected token 'end of print statement'": _SPACED_NAME,
    "chunk after expression": f" Compare with ==.{_SPACED_NAME}",
}
_RESERVED_NAMES = ("row", "model", "sample", "source_file", "source_row")


def load_job(
    source: JobSource,
    settings: Iterable[str] = (),
    check_inputs: bool = True,
    check_models: bool = True,
    shard: int = 0,
) -> Job:
    path = None if isinstance(source, Mapping) else Path(source)
    problems: list[str] = []
    raw = read_layers(source if isinstance(source, Mapping) else Path(source), settings, problems)
    mistakes = Mistakes(raw, str(path or "job"), problems)
    spec = mistakes.validated()
    for key, example in _EXAMPLES.items():
        if not getattr(spec, key) and not mistakes.touches(key):
            mistakes.add((), f"`{key}` is required, as in `{key}: {example}`.")

    checked = Checked(_steps(spec, mistakes), [])
    if spec.inputs and not mistakes.touches("steps"):
        checked = check_columns(spec, checked.steps, mistakes, check_inputs, shard)
    steps, columns, found, files = checked
    tasks = _tasks(spec, steps, mistakes)
    if spec.query and not any(step.keys.kind.takes_a_query for step in steps):
        mistakes.add(("query",), "needs `task: rerank`.")
    if check_models:
        _check_local_models(spec, {task.name for task in tasks}, mistakes)
    mistakes.raise_any()
    assert spec.output
    path, output = path and path.absolute(), Path(spec.output)
    return Job(path, spec, output, steps, tasks, columns, found, files)


def _steps(spec: Spec, mistakes: Mistakes) -> list[Step]:
    if not spec.steps:
        return [_step(spec, None, [], (), mistakes)]
    for key in _ONLY_IN_STEPS:
        if getattr(spec, key):
            mistakes.add((key,), "a job with `steps` sets this in a step.")
    steps: list[Step] = []
    reserved = _RESERVED_NAMES + (ITEM_VARIABLES if any(s.each for s in spec.steps) else ())
    for index, own in enumerate(spec.steps):
        if own.name in reserved or any(_clash(own.name, str(step.name)) for step in steps):
            mistakes.add(("steps", index, "name"), f"'{own.name}' is taken. Choose another name.")
        steps.append(_step(spec, own, steps, ("steps", index), mistakes))
    return steps


def _clash(first: str, second: str) -> bool:
    """Whether two steps would want the same result column."""
    short, long = sorted((first.lower(), second.lower()), key=len)
    suffixes = set(ANSWER_COLUMNS) - {"score"}  # a score is in the step's own column
    return short == long or long in (f"{short}_{suffix}" for suffix in suffixes)


def _step(
    spec: Spec, own: StepSpec | None, earlier: list[Step], at: Location, mistakes: Mistakes
) -> Step:
    mistakes_before = len(mistakes.found)
    given = {key: getattr(own, key) for key in own.model_fields_set} if own else {}
    keys = PromptKeys.model_construct(
        **{key: given.get(key, getattr(spec, key)) for key in PromptKeys.model_fields}
    )

    def parsed(kind: Callable[[str], Parsed], source: str | None, where: Location) -> Parsed | None:
        try:
            return kind(source) if source else None
        except TemplateSyntaxError as error:
            cause = str(error.message).rstrip(".")
            hint = _SYNTAX_HINTS.get(cause.partition(",")[0], "")
            file = (own if own and where[:-1] else spec).read_from.get(str(where[-1]))
            place = f"{os.path.normpath(file.path)}:{error.lineno}: " if file else ""
            mistakes.add(where, f"{place}not valid Jinja: {cause}.{hint}")
        except RecursionError:
            mistakes.add(where, "the template is nested too deeply.")
        return None

    def location(key: str) -> Location:
        return (*at, key) if key in given else (key,)

    system = parsed(Template, keys.system, location("system"))
    query = parsed(Template, keys.query, location("query")) if keys.kind.takes_a_query else None
    each = parsed(Each, keys.each, location("each"))
    check = parsed(partial(Condition, key="check"), keys.check, location("check"))
    prompt = parsed(Template, keys.prompt or (keys.each and "{{ item }}"), location("prompt"))
    if keys.prompt and not prompt:
        prompt = Template("{{ row }}")  # stands in, so that no check asks for a `prompt` column
    choices_from = ChoicesFrom(keys.choices_from) if keys.choices_from else None
    whens = [(spec.when, ("when",)), (own.when if own else None, (*at, "when"))]
    shown = {name for part in (system, query, prompt) if part for name in part.variables}
    labels = {step.name: step.keys.choices for step in earlier if step.keys.choices}
    sets = {step.name for step in earlier if step.keys.multiple}
    shown |= set() if prompt else {"prompt"}
    condition = partial(Condition, prose=shown - labels.keys() if len(shown) == 1 else ())
    conditions = tuple(c for source, where in whens if (c := parsed(condition, source, where)))
    for name, value in (pair for each in conditions for pair in each.compared):
        if name in sets:
            mistakes.add(location("when"), f"'{name}' is a list. Write {value!r} in {name}.")
        elif name in labels and not any(cells.equal(label, value) for label in labels[name]):
            listed = ", ".join(labels[name])
            mistakes.add(location("when"), f"'{name}' is never {value!r}. It is one of: {listed}.")
    for key, message in conflicts(keys, own or spec):
        mistakes.add(location(key), message)

    parts = [part for part in (system, query, prompt, each, choices_from, *conditions) if part]
    names = {name for part in parts for name in part.names}
    prompt_reads = [step for step in earlier if names & _variables_of(step)]
    parts += [check] if check else []
    names |= check.names if check else set()
    reads = [step for step in earlier if names & _variables_of(step)]
    from_steps = {name for step in reads for name in names & _variables_of(step)}
    for step in reads:
        if step.keys.kind.gives_vectors:
            mistakes.add(at, f"'{step.name}' is an embedding, which a template cannot read.")
        known = (step.keys.json_schema or {}).get("properties")
        for name, field in (pair for part in parts for pair in part.fields):
            if name == step.name and step.each:
                mistakes.add(at, f"'{name}' is a list. Write {name} | map(attribute='{field}').")
            elif name == step.name and isinstance(known, dict) and field not in known:
                mistakes.add(at, f"'{name}' has no field '{field}'.{did_you_mean(field, known)}")
    for message in _check_mistakes(check, keys) if check else ():
        mistakes.add(location("check"), message)
    columns = [
        name
        for part in (each, system, query, prompt, choices_from)
        if part
        for name in part.variables
    ]
    columns += [*OWN_PROMPT_COLUMNS * (not prompt), *keys.images]
    columns += (name for step in prompt_reads for name in step.columns)
    step = Step(
        name=own.name if own else None,
        keys=keys,
        system=system if keys.is_a_chat else None,
        prompt=prompt,
        conditions=conditions,
        each=each,
        check=check,
        constraint=_constraint(keys, at, mistakes),
        reads=tuple(str(step.name) for step in reads),
        prompt_reads=tuple(str(step.name) for step in prompt_reads),
        columns=tuple(dict.fromkeys(name for name in columns if name not in from_steps)),
        wave=max((step.wave + 1 for step in reads), default=0),
        query=query,
        choices_from=choices_from,
        confidences=tuple(sorted(from_steps - {step.name for step in reads})),
    )
    # After another mistake, the examples would be held against the wrong prompt or choices.
    if keys.examples and len(mistakes.found) == mistakes_before and not mistakes.rejected:
        return with_examples(step, own or spec, earlier, at, mistakes)
    return step


def _variables_of(step: Step) -> set[str]:
    """The names by which later steps read it."""
    return {str(step.name), *[f"{step.name}_confidence"] * step.keys.has_confidence}


def _check_mistakes(check: Condition, keys: PromptKeys) -> Iterable[str]:
    known = (keys.json_schema or {}).get("properties")
    if "parsed" in check.names and keys.json_schema is None and not keys.multiple:
        yield "`parsed` needs a `json_schema`. The answer's text is `output`."
    if not check.names & set(ANSWER_VARIABLES):
        yield "reads neither `output` nor `parsed`. For a condition on the row, use `when`."
    for name, field in check.fields:
        if name == "parsed" and isinstance(known, dict) and field not in known:
            yield f"'parsed' has no field '{field}'.{did_you_mean(field, known)}"


def _constraint(keys: PromptKeys, at: Location, mistakes: Mistakes) -> Constraint | None:
    for kind in KINDS:
        if (value := getattr(keys, kind)) is not None:
            try:
                if kind == "choices":
                    return constraint_for_labels(value, keys.multiple)
                return constraint_from(kind, value)
            except ValueError as error:
                mistakes.add((*at, kind), f"does not compile: {error}")
    return None


def _tasks(spec: Spec, steps: list[Step], mistakes: Mistakes) -> list[Task]:
    named = _named_models(spec, mistakes)
    owns: list[StepSpec | None] = [*spec.steps] or [None]
    tasks = []
    for name, job_model in named.items():
        for step, own in zip(steps, owns, strict=True):
            model = _step_model(own.model, named) if own and own.model else job_model
            layers: tuple[SamplingKeys, ...] = (spec, model, *([own] if own else []))
            settings = settings_for(step, model, layers)
            samples = job_model.samples or spec.samples
            tasks.append(Task(name, step, model, settings, samples, layers))
            if (budget := settings.thinking_budget or 0) >= settings.max_tokens:
                mistakes.add(
                    ("thinking",),
                    f"{budget} tokens of thoughts leave no room for the answer, as `max_tokens` "
                    f"({settings.max_tokens}) covers both. Raise `max_tokens`.",
                )
            if step.keys.images and not model.mmproj and not _may_bring_a_projector(model.source):
                mistakes.add(("images",), f"the model '{name}' needs an `mmproj` to see images.")
    return tasks


def _may_bring_a_projector(source: str) -> bool:
    """A repository or a folder may, and a single file does not."""
    is_folder = os.path.isdir(source) or os.path.isdir(source.rpartition(":")[0])
    return is_folder or source.startswith(("hf:", "ollama:"))


def _check_local_models(spec: Spec, names: set[str], mistakes: Mistakes) -> None:
    models: dict[Location, ModelSpec] = {("models", n): m for n, m in enumerate(spec.models)}
    for index, step in enumerate(spec.steps):
        if step.model and Path(step.model.source).name not in names:
            models["steps", index, "model"] = step.model
    for location, model in models.items():
        for key in ("source", "mmproj", "lora"):
            source = getattr(model, key)
            if source and not source.startswith(("hf:", "ollama:")) and not _exists(source):
                mistakes.add(
                    (*location, key),
                    f"there is no {source}. A model on the hub is written hf:OWNER/REPO, "
                    "and one of Ollama's ollama:NAME:TAG.",
                )


def _exists(source: str) -> bool:
    return os.path.exists(source) or os.path.isdir(source.rpartition(":")[0])


def _step_model(model: ModelSpec, named: dict[str, ModelSpec]) -> ModelSpec:
    """A bare name was taken for a path, as nothing else was known then."""
    return model if _exists(model.source) else named.get(Path(model.source).name, model)


def _named_models(spec: Spec, mistakes: Mistakes) -> dict[str, ModelSpec]:
    chosen = Counter(model.name for model in spec.models if model.name)
    named = {}
    for index, model in enumerate(spec.models):
        if model.name and model.name in named:
            mistakes.add(("models", index, "name"), f"two models are called '{model.name}'.")
        name = base = model.name or _default_name(model.source)
        number = 1
        while not model.name and (name in named or name in chosen):
            number += 1
            name = f"{base}-{number}"
        named[name] = model
    return named


def _default_name(source: str) -> str:
    if source.startswith("hf:"):
        source = re.sub(r"@[^:]*", "", source)
    name = re.split(r"[/\\]", source.removeprefix("ollama:").rstrip("/"))[-1]
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name)
