"""`report`: one HTML page about the results and the runs."""

from collections.abc import Sequence
from pathlib import Path

from batchllm.errors import UnusableError
from batchllm.job.tasks import Job
from batchllm.output.report.page import report_page
from batchllm.pipeline.staging import Wanted
from batchllm.pipeline.workspace import reading
from batchllm.runner.exporting import writing
from batchllm.runner.status import count_rows


def write_report(job: Job, file: Path, gold: Sequence[str], force: bool) -> None:
    if file.suffix.lower() not in (".html", ".htm"):
        raise UnusableError(f"The report is a web page. End {file} in .html.")
    wanted = Wanted(all_columns=bool(gold) and job.spec.keep is not None)
    with reading(job, wanted=wanted) as workspace, writing(workspace, file, force) as temporary:
        status = count_rows(workspace)
        page = report_page(workspace.select_all(), status, gold)
        temporary.write_text(page, encoding="utf-8")
