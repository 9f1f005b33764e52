"""`batchllm.results`: a job's results so far, or those in an output folder."""

from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa

from batchllm.inputs.frames import with_index_of
from batchllm.job.loading import JobSource, load_job
from batchllm.output.results import Results
from batchllm.output.stored import read_results
from batchllm.pipeline.workspace import reading


def results_of(source: JobSource) -> pa.Table:
    if not isinstance(source, Mapping) and Path(source).is_dir():
        return read_results(Path(source))
    job = load_job(source, check_models=False)
    with reading(job) as workspace:
        joined = Results(workspace.select_all())
        table = pa.concat_tables([joined.schema.empty_table(), *joined])
    first, *others = job.spec.inputs
    return table if others or first.table is None else with_index_of(first.table, table)
