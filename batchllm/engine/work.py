"""A request being answered: it has a sequence, reads its outputs, and fills in an Answer."""

import math
from abc import ABC, abstractmethod

import numpy as np

from batchllm.engine.llama.context import Floats
from batchllm.engine.prompts import Prompt
from batchllm.engine.sequence import Sequence
from batchllm.records import Answer, Request, Settings


class Work(ABC):
    def __init__(self, request: Request, answer: Answer, prompt: Prompt, room: int = 0) -> None:
        self.ticket, self.answer = request.ticket, answer
        self.sequence = Sequence(prompt.tokens, len(prompt.tokens) + room, prompt.blocks, self)
        self.done = False

    def prepare(self) -> None:  # noqa: B027
        """Called while a batch with an output for this work is being computed."""

    def scan(self, output: Floats) -> None:  # noqa: B027
        """Do ahead of `read` what goes through the whole vocabulary, beside other works' scans."""

    @abstractmethod
    def read(self, output: Floats) -> None:
        """Take the last token's output, and either extend the sequence or be done."""

    def fail(self, cause: str, message: str) -> None:
        self.answer.fail(cause, message)
        self.done = True


class Embedding(Work):
    def __init__(
        self, request: Request, answer: Answer, prompt: Prompt, settings: Settings
    ) -> None:
        super().__init__(request, answer, prompt)
        self._dimensions = settings.dimensions

    def read(self, output: Floats) -> None:
        output = output[: self._dimensions]
        self.answer.embedding = output / (np.sqrt(output @ output) or np.float32(1))
        self.done = True


class Scoring(Work):
    def __init__(self, request: Request, answer: Answer, prompt: Prompt, sigmoid: bool) -> None:
        super().__init__(request, answer, prompt)
        self._sigmoid = sigmoid

    def read(self, output: Floats) -> None:
        score = float(output[0])
        self.answer.score = math.exp(-np.logaddexp(0, -score)) if self._sigmoid else score
        self.done = True
