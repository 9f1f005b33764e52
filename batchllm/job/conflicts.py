"""Keys that cannot stand together, or that need another."""

from collections.abc import Iterable

from batchllm.job.grammars import KINDS
from batchllm.job.spec import PromptKeys, StepSpec


def conflicts(keys: PromptKeys, own: PromptKeys) -> Iterable[tuple[str, str]]:
    """Each key and its mistake. `keys` are `own` with the job's filled in."""
    constraints = [kind for kind in (*KINDS, "choices_from") if getattr(keys, kind) is not None]
    if len(constraints) > 1:
        yield constraints[1], f"cannot be combined with `{constraints[0]}`. Keep one."
    if constraints and own.stop:
        yield "stop", f"cannot be combined with `{constraints[0]}`, which ends the answer itself."
    if keys.scores and not keys.has_labels:
        yield "scores", "needs `choices`."
    if keys.scores and own.logprobs is not None:
        yield "logprobs", "cannot be combined with `scores`, which generates no tokens."
    if keys.kind.takes_a_query and not keys.query:
        yield "task", "needs a `query`, as in `query: '{{ question }}'`. `prompt` is the document."
    if own.query and not keys.kind.takes_a_query and isinstance(own, StepSpec):
        yield "query", "needs `task: rerank`."
    plain = "`raw`" if keys.kind.writes_text else f"`task: {keys.task}`"
    if own.system and not keys.is_a_chat:
        yield "system", f"is not used with {plain}. Put the text in `prompt`."
    if own.thinking and not keys.is_a_chat:
        yield "thinking", f"needs a chat template, which {plain} does without."
    if own.attempts > 1 and not keys.check and not getattr(own, "steps", None):
        yield "attempts", "needs a `check`, which says when to try again."
    if own.attempts > 1 and keys.scores:
        yield "attempts", "cannot be combined with `scores`, which always gives the same answer."
    if not keys.kind.writes_text:
        for key in (*constraints, "images", "logprobs", "check", "examples"):
            if getattr(own, key) not in (None, []):
                yield key, f"cannot be combined with `task: {keys.task}`."
    yield from _in_the_codebook(keys)


def _in_the_codebook(keys: PromptKeys) -> Iterable[tuple[str, str]]:
    if keys.multiple and not keys.has_labels:
        yield "multiple", "needs `choices` or `choices_from`."
    if keys.multiple and keys.scores:
        yield "scores", "cannot be combined with `multiple`, whose labels do not compete."
    if keys.examples and keys.images:
        yield "examples", "cannot be combined with `images`, as an example has only text."
    if keys.raw and keys.examples:
        yield "examples", "are turns of a chat, and `raw` has none. Write them into `prompt`."
    if keys.raw and keys.definitions:
        yield "choices", "`raw` has no system message for definitions. Write them into `prompt`."
