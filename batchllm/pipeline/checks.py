"""One pass of `check` over a unit's answers. A request whose answer fails it gets another key.

So attempts need no state of their own: following the log from the first key finds the last.
"""

import hashlib
import json
import pickle
from dataclasses import replace

import pyarrow as pa

from batchllm.errors import RowError
from batchllm.job.tasks import Task
from batchllm.pipeline.answers import Answers
from batchllm.pipeline.request_files import PROMPTS, Kind, RequestFile, RequestWriter
from batchllm.records import FAILED_CHECK, Answer, Extras, Row
from batchllm.store.parquet import read_parquet
from batchllm.texts import parse_json

_CHECKED = ["finish_reason", "output", "reasoning", "prompt_tokens", "output_tokens"]
_CHECKED += ["confidence", "scores", "logprobs", "truncated"]  # a failed row keeps these too
RETRY_TEMPERATURE = 0.7  # for a job at 0


def checked_columns(task: Task) -> list[str]:
    return [*_CHECKED, *["labels"] * task.step.scores_own_choices]


class Checker:
    def __init__(self, task: Task, may_quote: bool) -> None:
        self._task, self._may_quote = task, may_quote
        self._row: Row = {}

    def check(self, file: RequestFile, answers: Answers, writer: RequestWriter) -> None:
        """`answers` stands at the unit's first entry."""
        writer.long_texts.copy_from(file.long_texts)
        for table in read_parquet(file.path, 4096):
            entries = table.to_pylist()
            for entry, answer in zip(entries, answers.take(len(table)).to_pylist(), strict=True):
                if entry["row_values"]:
                    self._row = pickle.loads(entry["row_values"])
                if entry["unchecked"] and answer["finish_reason"] in ("stop", "length"):
                    entry |= self._verdict(entry, answer)
                    writer.any_retried |= entry["unchecked"]
            writer.write(pa.Table.from_pylist(entries, PROMPTS))

    def _verdict(self, entry: Row, answer: Row) -> Row:
        """What changes in the entry."""
        step, output, problem = self._task.step, answer["output"], ""
        assert step.check
        values = pickle.loads(entry["values"]) | {"output": output}
        values["parsed"] = parse_json(output) if step.answers_in_json else None
        try:
            if step.check.holds(self._row, values):
                return {"unchecked": False}
        except RowError as error:  # such as a word where a number was to be
            problem = f" ({error})" if self._may_quote else ""
        if entry["attempt"] < step.keys.attempts:
            return self._retried(entry)
        message = f"the answer fails `check`{problem}; with more `attempts`, it is sampled again"
        last = Answer(**answer).fail(FAILED_CHECK, message)
        return {
            "request": _derived(entry["request"], ["rejected", step.check.source, output]),
            "kind": Kind.SETTLED,
            "random": False,
            "unchecked": False,
            "error": message,
            "extras": pickle.dumps(last),
        }

    def _retried(self, entry: Row) -> Row:
        extras: Extras = pickle.loads(entry["extras"]) if entry["extras"] else Extras()
        settings = extras.settings or self._task.settings
        temperature = settings.sampling.temperature or RETRY_TEMPERATURE
        settings = replace(settings, sampling=replace(settings.sampling, temperature=temperature))
        return {
            "request": _derived(entry["request"], ["again", settings.shaping()]),
            "attempt": entry["attempt"] + 1,
            "extras": pickle.dumps(extras._replace(settings=settings)),
        }


def _derived(request: bytes, more: list[object]) -> bytes:
    return hashlib.sha256(request + json.dumps(more, sort_keys=True).encode()).digest()[:16]
