"""Answer with one of the `choices`, after any thoughts."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from batchllm.engine.generation import Generation
from batchllm.engine.labels import LabelSearch, LabelTree, Path
from batchllm.engine.llama.context import Floats
from batchllm.engine.llama.sampler import Sampler
from batchllm.records import LITTLE_PROBABILITY, Doubt, Settings

# Yields what is to follow the prompt, and is sent the logits after that.
Steps = Generator[Path, Floats, None]
_NEVER_DRAWN = 9  # a label e^9 times less likely than the best, at temperature 1
WANTED_TOKENS = 16


def margin_for(settings: Settings) -> float:
    """How far below the best a label's log probability must be before it is given up."""
    if settings.scores or settings.logit_bias:  # a bias can lift any label
        return np.inf
    return _NEVER_DRAWN * settings.sampling.temperature


class Labelling(Generation):
    def __init__(
        self, tree_for: Callable[[bool], LabelTree], explanations: Iterator[int], *common: Any
    ) -> None:
        """`tree_for` asks if the text ends in a space. An explanation uses up one of its kind."""
        super().__init__(*common)
        self._tree_for, self._explanations = tree_for, explanations
        request = common[0]
        self._names_its_scores = self._settings.scores and request.extras.settings is not None
        self._steps: Steps | None = None
        self._next: Path | None = None
        self.sequence.backtracks = tree_for(False).backtracks(margin_for(self._settings))

    def _begin_answer(self) -> None:
        self.sequence.branch_point = len(self.sequence.tokens)
        self._steps = self._label(self._tree_for(self._is_after_a_space()))
        next(self._steps)

    def scan(self, output: Floats) -> None:
        if not self._steps:
            return super().scan(output)
        try:
            self._next = self._steps.send(output)
        except StopIteration:
            self._next = None
        return None

    def read(self, output: Floats) -> None:
        if not self._steps:
            return super().read(output)
        if self._next is None:
            self.done = True
            return None
        start = self.sequence.branch_point
        written, kept = self.sequence.tokens[start:], 0
        while kept < min(len(written), len(self._next) - 1) and written[kept] == self._next[kept]:
            kept += 1
        self.sequence.rewind(start + kept)
        return self._extend(list(self._next[kept:]))

    def _label(self, tree: LabelTree) -> Steps:
        settings, answer = self._settings, self.answer
        assert settings.constraint
        search = LabelSearch(tree, margin_for(settings))
        first = yield ()
        if answer.logprobs is not None or settings.explains:
            first = first.copy()  # the next batch overwrites it
        prefix = search.read(first)
        while prefix:
            prefix = search.read((yield prefix))

        share = float(np.exp(search.total())) if settings.explains else 1.0
        if self._bias:
            search.add_bias(self._bias)
        shares = search.at_least() - search.total()
        label = self._drawn(shares) if settings.is_random else int(shares.argmax())
        tokens = search.tokens_of(label)
        answer.reasoning = self._reasoning()
        answer.output = settings.constraint.choices[label]
        answer.confidence = float(np.exp(shares[label]))
        answer.scores = np.exp(shares).tolist() if settings.scores else None
        answer.labels = list(settings.constraint.choices) if self._names_its_scores else None
        answer.output_tokens = min(answer.output_tokens + len(tokens), answer.max_tokens)
        for at, token in enumerate(tokens if answer.logprobs is not None else ()):
            self._note_logprobs((yield tokens[:at]) if at else first, token)
        if share < LITTLE_PROBABILITY:
            answer.doubt = Doubt(share, (yield from self._wanted(first)))

    def _drawn(self, logprobs: Any) -> int:
        # Penalties are about tokens, and these are labels.
        unpenalized = {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        sampling = replace(self._settings.sampling, **unpenalized)
        return Sampler(sampling, self._seed, len(logprobs), 1).sample(logprobs, None)

    def _wanted(self, logits: Floats) -> Generator[Path, Floats, str]:
        """What the model writes if it is left alone."""
        if next(self._explanations, None) is None:
            return ""
        tokens: Path = ()
        most = self.sequence.prompt_length + self._room.most - self.sequence.branch_point
        while (token := int(logits.argmax())) not in self._vocabulary.end_tokens:
            tokens += (token,)
            if len(tokens) >= min(most, WANTED_TOKENS):
                break
            logits = yield tokens
        return b"".join(map(self._vocabulary.piece, tokens)).decode(errors="replace")

    def _finish(self, reason: Any) -> None:
        """Only a row that has no room left for a label ends here."""
        super()._finish(reason)
        self._fail_as_cut_off("before the model had picked a label")
