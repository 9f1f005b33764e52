"""`export`: the results so far, in the format that a file's name asks for."""

from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from batchllm.errors import UnusableError
from batchllm.inputs import remote
from batchllm.inputs.finding import paths_of
from batchllm.job.tasks import Job
from batchllm.output.destinations import to_file, to_url
from batchllm.output.exports import write_export, write_json_lines
from batchllm.output.fields import with_field_columns
from batchllm.output.openai_output import output_lines
from batchllm.output.results import Results
from batchllm.output.wide import widen
from batchllm.pipeline.staging import Wanted
from batchllm.pipeline.workspace import Workspace, reading
from batchllm.runner.status import count_rows

_FORMATS = ("parquet", "jsonl", "csv", "xlsx", "openai")


def export_results(
    job: Job, target: str, kind: str | None, wide: bool, explode: str | None, force: bool
) -> int:
    """Returns how many rows are still pending, and so are not in the file."""
    name = _checked_url(target) if remote.is_url(target) else target
    kind = kind or Path(name).suffix.lower().lstrip(".")
    if kind not in _FORMATS:
        raise UnusableError(f"End {name} in .parquet, .jsonl, .csv or .xlsx, or pass --format.")
    if kind == "openai":
        if wide or job.spec.steps or job.spec.each:
            raise UnusableError(
                "OpenAI's format has one answer a line: no --wide, `steps` or `each`."
            )
        # The lines need their ids, whichever columns the job keeps.
        job = replace(job, spec=job.spec.model_copy(update={"keep": ["custom_id", "id", "url"]}))
    listed = [step.name for step in job.steps if step.name and step.each]
    if explode is not None and explode not in listed:
        these = f"These have: {', '.join(listed)}." if listed else "This job has none."
        raise UnusableError(f"--explode: '{explode}' is not a step with `each`. {these}")
    wanted = Wanted(all_items=explode is not None)
    with (
        reading(job, wanted=wanted) as workspace,
        _destination(workspace, target, force) as temporary,
    ):
        results = Results(workspace.select_all(), explode)
        if kind == "openai":
            write_json_lines(temporary, output_lines(results, job.spec.raw))
        else:
            _write_table(temporary, kind, results, wide, workspace.scratch)
        return count_rows(workspace).pending


def _write_table(path: Path, kind: str, results: Results, wide: bool, scratch: Path) -> None:
    schema, tables = widen(results) if wide else (results.schema, iter(results))
    if kind == "xlsx":
        from batchllm.output.workbook import write_workbook  # only it needs XlsxWriter

        write_workbook(path, *with_field_columns(schema, tables, keep_objects=False), scratch)
    elif kind == "csv" and wide:
        # Programs read CSV too, and they find each model's whole answer under its name.
        write_export(path, kind, *with_field_columns(schema, tables, keep_objects=True))
    else:
        write_export(path, kind, schema, tables)


def _checked_url(url: str) -> str:
    name = remote.shown(url)
    if remote.is_http(remote.checked(url)):
        raise UnusableError(f"Cannot write to {name}. Name an s3://, gs:// or hf:// URL.")
    _bucket, _, key = name.partition("://")[2].partition("/")
    if not key or key.endswith("/"):
        raise UnusableError(f"{name} is a folder. Add a file's name.")
    return name


def _destination(workspace: Workspace, target: str, force: bool) -> AbstractContextManager[Path]:
    if not remote.is_url(target):
        return writing(workspace, Path(target), force)
    if any(target == each.name for each in workspace.snapshot.files):
        raise UnusableError(f"{target} is one of the job's inputs. Choose another name.")
    return to_url(target, workspace.layout, force, workspace.scratch)


def writing(workspace: Workspace, file: Path, force: bool) -> AbstractContextManager[Path]:
    read = [each.path for each in workspace.snapshot.files]
    read += (Path(path) for own in workspace.job.spec.own_files for path in paths_of(own))
    if any(file.resolve() == path.resolve() for path in read):
        raise UnusableError(f"{file} is one of the job's inputs. Choose another name.")
    return to_file(file, workspace.layout, force)
