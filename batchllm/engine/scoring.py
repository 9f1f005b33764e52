"""The full probability of every choice, from sequences that share the prompt's cells."""

from dataclasses import replace

import numpy as np

from batchllm.engine.generation import Generation
from batchllm.engine.llama.context import Floats
from batchllm.engine.llama.vocabulary import Vocabulary
from batchllm.engine.logits import log_softmax
from batchllm.engine.prefix_cache import common_length, packed
from batchllm.engine.prompts import Prompt
from batchllm.engine.sequence import Run
from batchllm.engine.thinking import Phase
from batchllm.records import Constraint

Path = tuple[int, ...]
_END = -1


class ChoiceTree:
    """The choices' tokens as a tree. Each node needs the model's output once."""

    def __init__(self, constraint: Constraint, vocabulary: Vocabulary) -> None:
        tokenize = vocabulary.guidance.tokenize_str
        self.leaves = sorted((tuple(tokenize(text)), i) for text, i in constraint.spellings)
        self.branches: dict[Path, set[int]] = {}
        for path, _ in self.leaves:
            for depth, token in enumerate((*path, _END)):
                self.branches.setdefault(path[:depth], set()).add(token)


class Scoring(Generation):
    """Lets a reasoning model think first, as a Generation does, and then scores the choices."""

    def begin(self, tree: ChoiceTree) -> None:
        self._tree = tree
        self._logprobs_of: dict[tuple[Path, int], float] = {}
        self._unfinished = 0
        if self._phase is Phase.ANSWERING:
            self.unsubmitted.clear()
            self._begin_answer()

    def _begin_answer(self) -> None:
        if self.done:
            return
        before = Prompt(self._sequence.tokens, self._sequence.blocks)
        self._offset = len(before.tokens)
        previous = None
        for path, _ in self._tree.leaves:
            # The nodes that this path shares with the one before it are that one's to read.
            covered = 0 if previous is None else common_length(previous, packed(list(path))) + 1
            prompt = replace(before, tokens=[*before.tokens, *path])
            self.start(prompt, len(prompt.tokens), self._offset + covered - 1)
            previous = packed(list(path))
        self._unfinished = len(self._tree.leaves)

    def scan(self, run: Run, outputs: Floats) -> None:
        sequence = run.sequence
        if sequence is self._sequence:
            super().scan(run, outputs)
            return
        ends = sorted(self._vocabulary.end_tokens)
        for after, logits in enumerate(outputs, run.end - len(outputs) + 1):
            node = tuple(sequence.tokens[self._offset : after])
            logprobs = log_softmax(logits)
            for token in self._tree.branches[node]:
                chosen = logprobs[ends] if token == _END else logprobs[[token]]
                self._logprobs_of[node, token] = float(np.logaddexp.reduce(chosen))

    def read(self, run: Run, outputs: Floats) -> bool:
        if run.sequence is self._sequence:
            return super().read(run, outputs) or self._unfinished > 0
        if run.end < len(run.sequence.tokens):
            return False
        self._unfinished -= 1
        if not self._unfinished:
            self._conclude()
        return True

    def _conclude(self) -> None:
        assert self._settings.constraint
        choices = self._settings.constraint.choices
        totals = np.full(len(choices), -np.inf, np.float32)
        for path, choice in self._tree.leaves:
            steps = enumerate((*path, _END))
            total = sum(self._logprobs_of[path[:depth], token] for depth, token in steps)
            totals[choice] = np.logaddexp(totals[choice], total)
        scores = np.exp(log_softmax(totals))
        self.answer.scores = scores.tolist()
        self.answer.output = choices[int(scores.argmax())]
        self.answer.confidence = float(scores.max())
        self.done = True
