"""Generate an answer under a schema, a regular expression or a grammar, or as a set of labels."""

import json
from typing import Any, Literal

from batchllm.engine.constraints import CompiledConstraint
from batchllm.engine.generation import Generation
from batchllm.engine.llama.context import Floats
from batchllm.engine.replies.format import Phase
from batchllm.errors import RowError


class GuidedGeneration(Generation):
    def __init__(self, constraint: CompiledConstraint, *common: Any) -> None:
        super().__init__(*common)
        self._constraint, self._guide = constraint, constraint.guide()
        self._is_ahead = False  # the guide has taken tokens that found no room

    def start(self) -> None:
        if self._form.expected or self._reply.phase is not Phase.START:
            return super().start()
        # Waiting for thoughts that hardly ever come would cost every row a step.
        return self._begin_answer()

    def prepare(self) -> None:
        # A greedy row mostly needs no mask.
        if self._sampler and self._reply.phase is Phase.ANSWERING:
            self._guide.prepare()

    def scan(self, output: Floats) -> None:
        if not self._reply.in_a_header:
            self._scanned = self._next_token(output)

    def _begin_answer(self) -> None:
        self._reply.begin_exact_answer()
        self._write_forced()

    def _pick(self, logits: Floats) -> int:
        if self._reply.phase is not Phase.ANSWERING:
            return super()._pick(logits)
        guide = self._guide
        if self._sampler and not guide.is_in_an_escape:
            return self._sampler.sample(logits, guide.allowed())
        best = int(logits.argmax())
        # Checking one token is far cheaper than a mask, and the model mostly complies.
        if best not in self._vocabulary.silent and guide.allows(best):
            return best
        allowed = guide.allowed()
        return int(allowed[logits[allowed].argmax()])

    def _write(self, token: int) -> None:
        if self._reply.phase is not Phase.ANSWERING:
            return super()._write(token)
        self._append(token)
        try:
            self._guide.take(token)
        except RowError:
            self.answer.output, self.answer.reasoning = self._reply.answer, self._reasoning()
            raise
        return self._write_forced()

    def _write_forced(self) -> None:
        # A forced token has a log probability only if the model is run for it.
        for token in self._guide.take_forced() if self.answer.logprobs is None else []:
            if self._is_out_of_room():
                self._is_ahead = True
                break
            self._append(token)
        if self._guide.must_end() and not self._is_ahead:
            self._finish("stop")
        else:
            self._end_if_due()

    def _finish(self, reason: Literal["stop", "length"]) -> None:
        is_answering = self._reply.phase is Phase.ANSWERING
        is_whole = is_answering and not self._is_ahead and self._guide.can_end()
        self._guide.release()
        super()._finish(reason)
        if not is_whole:
            self._fail_as_cut_off(f"before it was complete under `{self._constraint.kind}`")
        elif problem := self._constraint.problem_with(self.answer.output or ""):
            self.fail("schema", f"the answer breaks the schema: {problem}")
        elif (constraint := self._settings.constraint) and constraint.kind == "multiple":
            chosen = json.loads(self.answer.output or "[]")
            in_order = [label for label in json.loads(constraint.source) if label in chosen]
            self.answer.output = json.dumps(in_order, ensure_ascii=False)
