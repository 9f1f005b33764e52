"""A request being answered: it starts sequences, reads their outputs, and fills in an Answer."""

from abc import ABC, abstractmethod

import numpy as np

from batchllm.engine.llama.context import Floats
from batchllm.engine.prompts import Prompt
from batchllm.engine.sequence import Run, Sequence
from batchllm.records import Answer, Request


class Work(ABC):
    def __init__(self, request: Request, answer: Answer) -> None:
        self.ticket, self.answer = request.ticket, answer
        self.done = self.reported = False
        self.unsubmitted: list[Sequence] = []

    def prepare(self) -> None:  # noqa: B027
        """Called while a batch with outputs for this work is being computed."""

    def scan(self, run: Run, outputs: Floats) -> None:  # noqa: B027
        """Do ahead of `read` what goes through the whole vocabulary, beside other runs' scans."""

    @abstractmethod
    def read(self, run: Run, outputs: Floats) -> bool:
        """Take a run's outputs, and say whether its sequence has ended."""

    def start(self, prompt: Prompt, max_length: int, first_output: int = -1) -> Sequence:
        tokens = prompt.tokens
        sequence = Sequence(tokens, max_length, first_output % len(tokens), prompt.blocks, self)
        self.unsubmitted.append(sequence)
        return sequence

    def fail(self, cause: str, message: str) -> None:
        self.answer.fail(cause, message)
        self.done = True

    def note_sharing(self, sequence: Sequence) -> None:
        self.answer.cached_tokens = min(self.answer.cached_tokens, sequence.shared)


class Embedding(Work):
    def __init__(self, request: Request, answer: Answer, prompt: Prompt) -> None:
        super().__init__(request, answer)
        self.start(prompt, len(prompt.tokens))

    def read(self, run: Run, outputs: Floats) -> bool:
        vector = outputs[0]
        self.answer.embedding = vector / (np.sqrt(vector @ vector) or np.float32(1))
        self.done = True
        return True
