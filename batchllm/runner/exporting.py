"""`export`: the results so far, in the format that a file's name asks for."""

from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from batchllm.errors import UnusableError
from batchllm.job.tasks import Job
from batchllm.output.exports import FORMATS, exporting, write_export, write_json_lines
from batchllm.output.openai_output import output_lines
from batchllm.output.results import Results
from batchllm.output.wide import widen
from batchllm.pipeline.staging import Wanted
from batchllm.pipeline.workspace import Workspace, reading
from batchllm.runner.status import count_rows


def export_results(
    job: Job, file: Path, kind: str | None, wide: bool, explode: str | None, force: bool
) -> int:
    """Returns how many rows are still pending, and so are not in the file."""
    kind = kind or file.suffix.lower().lstrip(".")
    if kind not in (*FORMATS, "openai"):
        raise UnusableError(f"End {file} in .parquet, .jsonl or .csv, or pass --format.")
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
    with reading(job, wanted=wanted) as workspace, writing(workspace, file, force) as temporary:
        results = Results(workspace.select_all(), explode)
        if kind == "openai":
            write_json_lines(temporary, output_lines(results, job.spec.raw))
        else:
            write_export(temporary, kind, *(widen(results) if wide else (results.schema, results)))
        return count_rows(workspace).pending


def writing(workspace: Workspace, file: Path, force: bool) -> AbstractContextManager[Path]:
    if any(file.resolve() == each.path.resolve() for each in workspace.snapshot.files):
        raise UnusableError(f"{file} is one of the job's inputs. Choose another name.")
    return exporting(file, workspace.layout, force)
