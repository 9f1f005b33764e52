"""`eval`: the answers so far, held against gold labels."""

from collections.abc import Sequence
from typing import Any

from batchllm.errors import UnusableError
from batchllm.job.tasks import Job
from batchllm.output.evaluation.evaluation import evaluate
from batchllm.pipeline.staging import Wanted
from batchllm.pipeline.workspace import reading


def evaluate_job(
    job: Job, gold: str | Sequence[str], most_labels: int | None = None
) -> dict[str, Any]:
    """The data of `eval --json`. `gold` is one or more of COLUMN and STEP.FIELD=COLUMN."""
    gold = [gold] if isinstance(gold, str) else gold
    if not (isinstance(gold, list | tuple) and gold and all(isinstance(g, str) for g in gold)):
        raise UnusableError(
            f"`gold` is a column's name or 'STEP.FIELD=COLUMN', or a list of them, not {gold!r}."
        )
    with reading(job, wanted=Wanted(all_columns=job.spec.keep is not None)) as workspace:
        evaluation = evaluate(workspace.select_all(), gold, most_labels)
    if all(result["pending"] == result["total"] for result in evaluation["results"]):
        raise UnusableError(
            "No row is answered for the job as it is now. Start with `batchllm run`."
        )
    return evaluation
