"""A run's traces on disk: its live progress for `status`, and its line in the history."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from batchllm import __version__
from batchllm.disk import write_note
from batchllm.layout import OutputLayout
from batchllm.planning.explain import describe_workers
from batchllm.records import Counters, Shard
from batchllm.runner.stopping import Stopper
from batchllm.store.history import RunRecord, append_history
from batchllm.workers.progress import Observer, Progress, RunSummary

_LIVE_SECONDS = 3


class Journal(Observer):
    """Passes everything on to the observer that the caller gave."""

    def __init__(
        self, layout: OutputLayout, shard: Shard, summary: RunSummary, other: Observer
    ) -> None:
        self._layout, self._shard, self._summary, self._other = layout, shard, summary, other
        self.started_at = datetime.now(UTC)
        self._written = time.monotonic()

    def started(self, progress: Progress) -> None:
        self._other.started(progress)

    def advanced(self, progress: Progress) -> None:
        self._other.advanced(progress)
        if time.monotonic() - self._written > _LIVE_SECONDS:
            self._written = time.monotonic()
            note = {
                "shard": str(self._shard),
                "host": socket.gethostname(),
                "updated": time.time(),
                "rows_per_second": progress.per_second(progress.done),
            }
            write_note(self._layout.progress(self._shard), note, self._layout.scratch(self._shard))

    def ended(self, progress: Progress) -> None:
        self._other.ended(progress)
        self._layout.progress(self._shard).unlink(missing_ok=True)

    @contextmanager
    def recording(self, stopper: Stopper) -> Iterator[None]:
        message = None
        try:
            yield
        except BaseException as error:
            failure = stopper.as_stop(error)
            self._summary.exit_code, message = getattr(failure, "exit_code", 1), str(failure)
            raise
        finally:
            with stopper.deferred(), suppress(OSError):  # the disk may be what failed
                if self._layout.state.exists():
                    append_history(self._layout, self._entry(message))

    def _entry(self, message: str | None) -> RunRecord:
        summary, total = self._summary, Counters()
        for progress in summary.models:
            total.add(progress.counters)
        return {
            "started": self.started_at.isoformat(timespec="milliseconds"),
            "finished": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "host": socket.gethostname(),
            "version": __version__,
            "shard": str(self._shard),
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
            "exit_code": summary.exit_code,
            "error": message,
            "rows": summary.rows,
            "failed": summary.failed,
            "prompt_tokens": total.prompt_tokens,
            "cached_tokens": total.cached_tokens,
            "output_tokens": total.output_tokens,
            "models": [_model_entry(progress) for progress in summary.models],
        }


def _model_entry(progress: Progress) -> RunRecord:
    return {
        "name": progress.label,
        "weight_format": progress.plan.problem.needs.weight_format,
        "plan": {"workers": describe_workers(progress.plan), "reasons": progress.plan.reasons},
        "rows": progress.done,
        "seconds": round(progress.seconds, 3),
        "worker_seconds": round(progress.counters.seconds, 3),
        "llama_seconds": round(progress.counters.native_seconds, 3),
        "mean_concurrency": round(progress.mean_concurrency, 1),
        "timeline": progress.timeline,
    }
