"""Check the columns that a job names against those that its inputs have."""

import re
from dataclasses import replace

from batchllm.errors import InputChangedError, InputError, did_you_mean
from batchllm.inputs.files import find_files
from batchllm.inputs.headers import folded
from batchllm.inputs.reading import read_batches
from batchllm.job import openai_lines
from batchllm.job.conditions import ANSWER_VARIABLES
from batchllm.job.items import ITEM_VARIABLES
from batchllm.job.jinja import expression_for
from batchllm.job.messages import CONVERSATIONS
from batchllm.job.mistakes import Location, Mistakes
from batchllm.job.spec import Spec
from batchllm.job.tasks import Step
from batchllm.records import Row
from batchllm.task_kinds import task_for

OWN_PROMPT_COLUMNS = ("messages", "prompt", "body")
_MAY_HOLD_A_PROMPT = {*OWN_PROMPT_COLUMNS, CONVERSATIONS}
_FIRST_ROWS = 50


def check_columns(
    spec: Spec, steps: list[Step], mistakes: Mistakes, check_inputs: bool
) -> tuple[list[Step], list[str], list[str]]:
    """The steps, with the task that the input asks for; the columns they name; and those found."""
    required: dict[str, Location] = {}
    named: list[str] = []
    for index, step in enumerate(steps):
        at: Location = ("steps", index) if step.name else ()
        parts = [("each", step.each), ("system", step.system), ("prompt", step.prompt)]
        for key, part in [*parts, *(("when", c) for c in step.conditions), ("check", step.check)]:
            given = {*step.reads, *(ITEM_VARIABLES if step.keys.each and key != "each" else ())}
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
    try:
        found, first_row = _columns_found(spec, columns, set(required), needs_prompt)
    except InputError as error:
        if check_inputs and not mistakes.found:
            raise
        if check_inputs:
            mistakes.add(("inputs",), str(error))
        return steps, columns, []

    listed = f"The columns are: {', '.join(repr(name[:40]) for name in found[:20])}."
    for name, location in required.items():
        if found and name not in found and check_inputs:
            later = any(step.name == name for step in steps)
            advice = did_you_mean(name, [*found, *(step.name for step in steps if step.name)])
            close = next((column for column in found if f"'{column}'?" in advice), name)
            if expression_for(close) != close and location[-1] not in ("images", "keep"):
                advice += f" Write it as {expression_for(close)}."
            advice = " A step can read only the steps before it." if later else advice
            if name == "item" and location[-1] == "images":
                advice = " `images: item` needs an `each` that is just a column's name."
            mistakes.add(location, f"'{name}' is not a column of the inputs.{advice} {listed}")
    if found and needs_prompt and check_inputs and not set(found) & _MAY_HOLD_A_PROMPT:
        mistakes.add(
            (),
            "the inputs have no `prompt`, `messages` or `conversations` column, so the job needs a "
            f"template, as in `prompt: '{{{{ {expression_for(found[-1][:40])} }}}}'`. {listed}",
        )
    _check_braces(steps, found, mistakes)
    task = openai_lines.is_line(first_row) and task_for(openai_lines.endpoint(first_row))
    if task and needs_prompt and not spec.steps and "task" not in spec.model_fields_set:
        steps = [replace(steps[0], keys=steps[0].keys.model_copy(update={"task": task}))]
    return steps, columns, found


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


def _columns_found(
    spec: Spec, columns: list[str], required: set[str], needs_prompt: bool
) -> tuple[list[str], Row]:
    """Reads on only while a column is missing: a later row or file may still have it."""
    found: dict[str, None] = {}
    first_row: Row = {}
    try:
        for batch in read_batches(find_files(spec), columns, first_size=_FIRST_ROWS):
            for row in batch.rows:
                first_row = first_row or row
                found |= dict.fromkeys(row)
            has_prompt = not needs_prompt or any(name in found for name in _MAY_HOLD_A_PROMPT)
            if found and has_prompt and required <= found.keys():
                break
    except InputChangedError:  # the next listing will not have it
        return _columns_found(spec, columns, required, needs_prompt)
    return list(found), first_row
