"""Which columns the inputs have. While one is missing, a later row may still have it."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from batchllm.errors import InputChangedError
from batchllm.inputs.files import InputFile
from batchllm.inputs.finding import find_files
from batchllm.inputs.reading import read_batches
from batchllm.job import openai_lines
from batchllm.job.spec import Spec
from batchllm.task_kinds import task_for

_FIRST_ROWS = 50


class Found(NamedTuple):
    columns: list[str]
    task: str | None  # if the first row is an OpenAI line


@dataclass(frozen=True)
class ColumnSearch:
    named: list[str]
    required: list[str]
    one_of: tuple[str, ...]

    def in_inputs(self, spec: Spec, shard: int) -> tuple[Found, list[InputFile]]:
        """With their files. Of remote ones, a shard starts with one that is likely its own."""
        try:
            files = find_files(spec)
            start = shard % len(files) if files and all(file.remote for file in files) else 0
            found = self._in_files(files[start:] + files[:start])
            return self._in_files(files) if start and found.task else found, files
        except InputChangedError:  # the next listing will not have it
            return self.in_inputs(spec, shard)

    def _in_files(self, files: list[InputFile]) -> Found:
        found = Found([], None)
        for source, group in groupby(files, _object_to_fetch):
            own = list(group)
            found = self._in_object(own[0], found) if source else self._read(own, found)
            if self._is_enough(found.columns):
                break
        return found

    def _in_object(self, file: InputFile, before: Found) -> Found:
        assert file.remote
        options = [file.format, file.options.encoding, file.options.delimiter, file.options.sheet]
        question = [vars(self), options, before]
        return Found(*file.remote.remembered(question, lambda: self._read([file], before)))

    def _read(self, files: Iterable[InputFile], before: Found) -> Found:
        columns, task = dict.fromkeys(before.columns), before.task
        for batch in read_batches(
            files, self.named, first_size=_FIRST_ROWS, earlier=before.columns
        ):
            for row in batch.rows:
                if not columns and openai_lines.is_line(row):
                    task = task_for(openai_lines.endpoint(row))
                columns |= dict.fromkeys(row)
            if self._is_enough(list(columns)):
                break
        return Found(list(columns), task)

    def _is_enough(self, columns: list[str]) -> bool:
        has_one = not self.one_of or any(name in columns for name in self.one_of)
        return bool(columns) and has_one and set(self.required) <= set(columns)


def _object_to_fetch(file: InputFile) -> object:
    return file.remote and file.format != "documents" and (file.remote, file.options.sheet)
