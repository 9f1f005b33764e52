"""An entry of a job's `inputs`."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from batchllm.errors import InputError
from batchllm.inputs.frames import as_arrow_table
from batchllm.inputs.remote import is_url
from batchllm.job.section import Section
from batchllm.job.values import (
    NonEmpty,
    folder_of,
    known_encoding,
)


class InputSpec(Section):
    path: NonEmpty
    """A file, a glob such as `data/**/*.jsonl`, or a folder. It may be local or a URL."""
    format: (
        Literal["jsonl", "json", "csv", "tsv", "parquet", "xlsx", "text", "documents"] | None
    ) = None
    """Default: by the file's extension. `documents` makes each file one row."""
    encoding: Annotated[str, AfterValidator(known_encoding)] = "utf-8"
    """For text with no byte order mark."""
    delimiter: (
        Annotated[
            str,
            BeforeValidator(lambda value: "\t" if value in ("\\t", "tab") else value),
            Field(pattern=r'^[^"\r\n]$'),
        ]
        | None
    ) = None
    """One character. Default: the comma, semicolon, tab or bar that the header uses."""
    sheet: str | None = None
    """A worksheet's name. Default: the only one with the job's columns."""
    folder: SkipJsonSchema[str]  # where a relative `path` starts
    files: SkipJsonSchema[list[str] | None] = None  # what it matched when the job was frozen
    table: SkipJsonSchema[Any] = None  # given through the Python API
    wants_text: SkipJsonSchema[bool] = False  # the job reads `text`, so a .txt file is a document
    variable: SkipJsonSchema[str | None] = None  # holds a frozen job's URL, with its credentials

    @property
    def url(self) -> str | None:
        if self.variable and self.variable not in os.environ:
            raise InputError(
                f"The credentials for {self.path} are in {self.variable}, which did not reach this "
                "task. Let Slurm export the environment, or put the login in ~/.netrc."
            )
        path = os.environ[self.variable] if self.variable else self.path
        return path if is_url(path) else None

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        if isinstance(value, str | Path):
            return {"path": value}
        is_table = hasattr(value, "columns") or hasattr(value, "__arrow_c_stream__")
        return {"path": "table", "table": as_arrow_table(value)} if is_table else value

    @model_validator(mode="before")
    @classmethod
    def _locate(cls, value: Any) -> Any:
        value = value if isinstance(value, dict) else cls.from_short_form(value)
        if not isinstance(value, dict):
            return value
        path = value.get("path")
        plain = {"path": str(path)} if isinstance(path, Path) else {}
        return {"folder": str(folder_of(path)), **value, **plain}
