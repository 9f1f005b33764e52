"""Check the columns that a job names against those that its inputs have."""

import re
from dataclasses import replace
from typing import NamedTuple

from batchllm.errors import InputError, did_you_mean
from batchllm.inputs.files import InputFile
from batchllm.inputs.headers import folded
from batchllm.job.column_search import ColumnSearch
from batchllm.job.conditions import ANSWER_VARIABLES
from batchllm.job.items import ITEM_VARIABLES
from batchllm.job.jinja import expression_for
from batchllm.job.messages import CONVERSATIONS
from batchllm.job.mistakes import Location, Mistakes
from batchllm.job.spec import Spec
from batchllm.job.tasks import Step

OWN_PROMPT_COLUMNS = ("messages", "prompt", "body")
_MAY_HOLD_A_PROMPT = (*OWN_PROMPT_COLUMNS, CONVERSATIONS)
_PLAIN_NAMES = ("images", "keep", "choices_from")  # keys that hold no Jinja


class Checked(NamedTuple):
    steps: list[Step]  # with the task that the input asks for
    named: list[str]
    found: list[str] = []  # noqa: RUF012
    files: list[InputFile] = []  # noqa: RUF012


def check_columns(
    spec: Spec, steps: list[Step], mistakes: Mistakes, check_inputs: bool, shard: int
) -> Checked:
    required: dict[str, Location] = {}
    named: list[str] = []
    for index, step in enumerate(steps):
        at: Location = ("steps", index) if step.name else ()
        parts = [("each", step.each), ("system", step.system), ("prompt", step.prompt)]
        parts += [("query", step.query), ("choices_from", step.choices_from)]
        for key, part in [*parts, *(("when", c) for c in step.conditions), ("check", step.check)]:
            given = {*step.reads, *step.confidences}
            given |= set(ITEM_VARIABLES if step.keys.each and key != "each" else ())
            given |= set(ANSWER_VARIABLES if key == "check" else ())
            for name in part.variables if part else []:
                if part and not (name in given and name in part.names):
                    named.append(name)
                    if name not in part.optional:
                        required.setdefault(name, (*at, key))
        required |= dict.fromkeys(step.image_columns, (*at, "images"))
        named += step.image_columns
        named += () if step.prompt else OWN_PROMPT_COLUMNS[:2]
    required |= dict.fromkeys(spec.keep or [], ("keep",))
    columns = list(dict.fromkeys([*named, *(spec.keep or [])]))
    needs_prompt = not all(step.prompt for step in steps) and not mistakes.touches("prompt")
    if "text" in columns and "prompt" not in columns:
        for entry in spec.inputs:
            entry.wants_text = True
    search = ColumnSearch(columns, sorted(required), _MAY_HOLD_A_PROMPT * needs_prompt)
    try:
        # Such a template sees how the first file spells its columns.
        (found, task), files = search.in_inputs(
            spec, 0 if any(s.reads_whole_rows for s in steps) else shard
        )
    except InputError as error:
        if check_inputs and not mistakes.found:
            raise
        if check_inputs:
            mistakes.add(("inputs",), str(error))
        return Checked(steps, columns)

    listed = f"The columns are: {', '.join(repr(name[:40]) for name in found[:20])}."
    for name, location in required.items():
        if found and name not in found and check_inputs:
            later = any(step.name == name for step in steps)
            advice = did_you_mean(name, [*found, *(step.name for step in steps if step.name)])
            close = next((column for column in found if f"'{column}'?" in advice), name)
            if expression_for(close) != close and location[-1] not in _PLAIN_NAMES:
                advice += f" Write it as {expression_for(close)}."
            advice = " A step can read only the steps before it." if later else advice
            if any(name == f"{step.name}_confidence" for step in steps):
                advice = " A step can read the confidence of an earlier one that picks one label."
            if name == "item" and location[-1] == "images":
                advice = " `images: item` needs an `each` that is just a column's name."
            mistakes.add(location, f"'{name}' is not a column of the inputs.{advice} {listed}")
    if found and needs_prompt and check_inputs and not set(found) & {*_MAY_HOLD_A_PROMPT}:
        mistakes.add(
            (),
            "the inputs have no `prompt`, `messages` or `conversations` column, so the job needs a "
            f"template, as in `prompt: '{{{{ {expression_for(found[-1][:40])} }}}}'`. {listed}",
        )
    _check_braces(steps, found, mistakes)
    if task and needs_prompt and not spec.steps and "task" not in spec.model_fields_set:
        steps = [replace(steps[0], keys=steps[0].keys.model_copy(update={"task": task}))]
    return Checked(steps, columns, found, files)


def _check_braces(steps: list[Step], found: list[str], mistakes: Mistakes) -> None:
    """Python's `{text}` is plain text to Jinja, and every row would get the same prompt."""
    columns = {folded(name): name for name in found}
    for index, step in enumerate(steps):
        if step.prompt and step.prompt.is_constant and not step.columns:
            words = map(folded, re.findall(r"\{([^{}]+)\}", step.prompt.source))
            if name := next((columns[word] for word in words if word in columns), None):
                mistakes.add(
                    ("steps", index, "prompt") if step.name else ("prompt",),
                    f"a column needs double braces, as in {{{{ {expression_for(name)} }}}}.",
                )
