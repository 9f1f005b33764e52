"""`examples`: rows with their answers, rendered through a step's prompt as earlier turns."""

import json
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from batchllm.errors import InputError, RowError
from batchllm.inputs.finding import find_files
from batchllm.inputs.reading import read_batches
from batchllm.job.example_answers import written_answer
from batchllm.job.input_spec import InputSpec
from batchllm.job.mistakes import Location, Mistakes
from batchllm.job.spec import PromptKeys, Spec
from batchllm.job.tasks import Step, Turn
from batchllm.job.templates import OWN_PROMPT
from batchllm.records import Row
from batchllm.texts import parse_json

MAX_EXAMPLES = 1000
_MOST_MISTAKES = 10


class _Example(NamedTuple):
    row: Row
    place: str  # in its file, if it has one


def with_examples(
    step: Step, own: PromptKeys, earlier: list[Step], at: Location, mistakes: Mistakes
) -> Step:
    """A file's rows take its place in `own`, so that the spec says all that shapes a prompt."""
    at, prompt = (*at, "examples"), step.prompt or OWN_PROMPT
    wanted = [*prompt.variables, *(step.choices_from.variables if step.choices_from else ())]
    answer_key = "output" if "answer" in wanted else "answer"
    try:
        examples = _listed(own.examples, [*wanted, answer_key])
    except InputError as error:
        mistakes.add(at, str(error))
        return step
    is_json = {other.name for other in earlier if other.answers_in_json or other.each}
    turns: list[Turn] = []
    before = len(mistakes.found)
    for index, (row, place) in enumerate(examples):
        if answer_key not in row:
            why = "As the prompt reads a column `answer`, that name is taken. " * (
                "answer" in wanted
            )
            problem = f"{why}Give the example's answer under `{answer_key}`"
        else:
            try:
                values = {n: _decoded(v) if n in is_json else v for n, v in row.items()}
                turns += _turns(step, values, answer_key)
                continue
            except RowError as error:
                problem = str(error)
        mistakes.add(at if place else (*at, index), f"{place}{problem}.")
        if len(mistakes.found) - before >= _MOST_MISTAKES:
            break
    own.examples = step.keys.examples = [example.row for example in examples]
    return replace(step, examples=tuple(turns))


def _decoded(value: Any) -> Any:
    """An earlier step's list or object, which a CSV file holds as JSON."""
    decoded = parse_json(value) if isinstance(value, str) else None
    return value if decoded is None else decoded


def _listed(given: list[Row] | InputSpec | None, wanted: list[str]) -> list[_Example]:
    if isinstance(given, InputSpec):
        examples = _read(given, wanted)
    else:
        examples = [_Example(row, "") for row in given or []]
    if len(examples) > MAX_EXAMPLES:
        raise InputError(f"there are more than the limit of {MAX_EXAMPLES:,}. Keep the best few.")
    # As a frozen job has them, where a date is text.
    return [_Example(json.loads(json.dumps(row, default=str)), place) for row, place in examples]


def _read(entry: InputSpec, wanted: list[str]) -> list[_Example]:
    files = find_files(Spec.model_construct(inputs=[entry]))
    batches = read_batches(files, wanted, size=MAX_EXAMPLES + 1)
    rows = ((batch, at) for batch in batches for at in range(len(batch.rows)))
    examples = []
    for batch, at in islice(rows, MAX_EXAMPLES + 1):
        place = f"{batch.sources[at]}:{batch.lines[at]}: "
        if at in batch.malformed:
            raise InputError(f"{place}{batch.problem(at, quoting=True)}")
        examples.append(_Example(batch.rows[at], place))
    if not examples:
        raise InputError(f"{files[0].name} has no rows.")
    return examples


def _turns(step: Step, example: Row, answer_key: str) -> list[Turn]:
    row = {name: value for name, value in example.items() if name != answer_key}
    labels, after = step.keys.choices, ""
    if step.choices_from:
        row = step.choices_from.decoded(row)
        choices = step.choices_from.read(row, {})
        labels, after = list(choices), step.after_the_prompt(choices)
    defaults = {"item_index": 0} if step.each and "item_index" not in row else {}
    question, spans = (step.prompt or OWN_PROMPT).render_marked(row, defaults)
    answer = written_answer(example[answer_key], step, labels)
    spans += [(len(question), len(question) + len(after))] if after else []
    return [Turn("user", question + after, spans), Turn("assistant", answer, [(0, len(answer))])]
