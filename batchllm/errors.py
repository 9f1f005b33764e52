"""The errors that users see. Each message names the place and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class BatchllmError(Exception):
    """The base of every error that batchllm raises on purpose."""

    exit_code = 1


class RunError(BatchllmError):
    """The run failed. What it had finished is kept."""


class UnusableError(BatchllmError):
    """The job cannot start, and nothing ran."""

    exit_code = 2


class SpecError(UnusableError):
    """The job spec has mistakes; `problems` has one line for each."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class InputError(UnusableError):
    """An input file is missing or cannot be read."""


class InputChangedError(InputError):
    """An input was removed or changed between being listed and being read."""


class ModelError(UnusableError):
    """A model cannot be found, converted or used for this job."""


class ResourceError(UnusableError):
    """This machine, installation or output folder cannot run the job."""


class StoppedError(BatchllmError):
    """The run stopped early at a checkpoint. Run it again to go on."""

    exit_code = 75


class BusyError(StoppedError):
    """Another run is working on the same rows."""


class RowError(Exception):
    """One row cannot be answered; the others go on. `cause` groups such failures in `status`."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def did_you_mean(name: str, known: Iterable[str]) -> str:
    spellings = {candidate.casefold(): candidate for candidate in known}
    close = get_close_matches(name.casefold(), spellings, n=1)
    return f" Did you mean '{spellings[close[0]]}'?" if close else ""
