"""Generate one answer, token by token."""

import hashlib
from typing import Any, Literal

import numpy as np

from batchllm.engine.llama.context import Floats
from batchllm.engine.llama.sampler import Sampler
from batchllm.engine.llama.vocabulary import Vocabulary
from batchllm.engine.logits import likeliest, log_softmax
from batchllm.engine.prompts import Prompt
from batchllm.engine.replies.format import Phase
from batchllm.engine.replies.reader import ReplyReader
from batchllm.engine.room import Room
from batchllm.engine.work import Work
from batchllm.records import (
    CUT_OFF,
    THINKING_BUDGET,
    THINKING_LIMIT,
    Answer,
    Key,
    Request,
    Settings,
)


def seed_for(key: Key) -> int:
    """From the key alone, so that no slot, worker or shard changes it."""
    digest = hashlib.sha256(f"{key.setup} {key.request.hex()} {key.repeat} {key.sample}".encode())
    return int.from_bytes(digest.digest()[:4]) >> 1  # all ones would mean "pick any seed"


class Generation(Work):
    """Free text. A subclass constrains the answer, which starts after any thoughts."""

    def __init__(
        self,
        request: Request,
        answer: Answer,
        prompt: Prompt,
        room: Room,
        settings: Settings,
        vocabulary: Vocabulary,
    ) -> None:
        super().__init__(request, answer, prompt, room.expected)
        self._settings, self._vocabulary, self._room = settings, vocabulary, room
        self._form, self._seed = prompt.form, seed_for(request.key)
        # A constraint says where its answer ends, and a stop string would break it.
        stops = () if settings.constraint else settings.stop
        self._reply = ReplyReader(prompt.form, prompt.phase, stops, prompt.continues)
        self._scanned: int | None = None
        self._bias = dict(settings.logit_bias)
        self._sampler = None
        if settings.is_random or settings.sampling.penalized:
            self._sampler = Sampler(settings.sampling, self._seed, vocabulary.size, room.output)
        if settings.logprobs is not None:
            answer.logprobs = []
        # Where the model began what may be a header, and its logits there.
        self._header_start: tuple[int, Floats] | None = None

    def start(self) -> None:
        """Write what needs no model. That can be the whole answer."""
        reply = self._reply
        if reply.phase is Phase.THINKING and not self._room.thoughts:
            self._cut_thoughts()
        elif not self._settings.constraint:
            return
        elif reply.phase is Phase.ANSWERING:
            self._begin_answer()
        elif not reply.may_think or (reply.phase is Phase.GAP and self._gap_is_known()):
            self._skip_to_the_answer()

    def scan(self, output: Floats) -> None:
        if self._reply.phase is Phase.THINKING or not self._settings.constraint:
            self._scanned = self._next_token(output)

    def read(self, output: Floats) -> None:
        if self._reply.in_a_header and self._settings.constraint:
            return self._read_before_a_constraint(output)
        token = self._next_token(output) if self._scanned is None else self._scanned
        self._scanned = None
        if token not in self._vocabulary.end_tokens:
            self._note_header(output)
            self._write(token)
        elif self._reply.phase is Phase.ANSWERING or self._may_end_here():
            self.answer.output_tokens += 1
            self._finish("stop")
        else:  # it has only thought so far
            self._skip_to_the_answer()
        return None

    def _may_end_here(self) -> bool:
        return self._reply.has_an_answer and not self._settings.constraint

    def _read_before_a_constraint(self, logits: Floats) -> None:
        """The model may write its markers and the space after them, but nothing else."""
        token = int(self._biased(logits).argmax())
        is_an_end = token in self._vocabulary.end_tokens
        if not is_an_end and self._reply.belongs_to_a_header(self._vocabulary.piece(token)):
            if self._vocabulary.piece(token).strip():
                self._note_header(logits)
            return self._write(token)
        length, logits = self._header_start or (len(self.sequence.tokens), logits)
        self._skip_to_the_answer()
        if self._reply.in_a_header:
            self._reply.begin_answer()
            self._begin_answer()
        if not self.done and len(self.sequence.tokens) == length:
            self.scan(logits)
            self.read(logits)
        return None

    def _note_header(self, logits: Floats) -> None:
        if self._reply.in_a_header and not self._header_start:
            self._header_start = (len(self.sequence.tokens), logits.copy())

    def _write(self, token: int) -> None:
        """Append a token that the model chose, and act on where that leaves the reply."""
        reply, before = self._reply, self._reply.phase
        self._append(token)
        if reply.phase is not before:
            self._header_start = None
        if reply.phase is not Phase.ANSWERING and (self._form.expected or reply.has_thought):
            is_spent = self.answer.output_tokens >= self._room.thoughts
            # Markers never take the answer's tokens.
            self.answer.output_tokens = min(self.answer.output_tokens, self._room.thoughts)
            if reply.phase is Phase.THINKING and (is_spent or not reply.may_think):
                return self._cut_thoughts()
        if self._settings.constraint and reply.phase is not before:
            if reply.phase is Phase.ANSWERING:
                return self._begin_answer()
            if reply.phase is Phase.GAP and self._form.header:
                return self._skip_to_the_answer()
        return self._end_if_due()

    def _append(self, token: int) -> None:
        self._extend([token])
        self.answer.output_tokens += 1
        if self._sampler:
            self._sampler.accept(token)
        self._reply.add(self._vocabulary.piece(token), token in self._vocabulary.silent)

    def _extend(self, tokens: list[int]) -> None:
        sequence = self.sequence
        sequence.extend(tokens)
        if len(sequence.tokens) > sequence.max_length:
            sequence.max_length = sequence.prompt_length + self._room.most

    def _end_if_due(self) -> None:
        if self._reply.ended:
            self._finish("stop")
        elif self._is_out_of_room():
            self._finish("length")

    def _is_out_of_room(self) -> bool:
        is_at_the_limit = self.answer.output_tokens >= self._room.output
        return is_at_the_limit or self.sequence.generated >= self._room.most

    def _cut_thoughts(self) -> None:
        if self._settings.thinking is not False:
            as_asked = self._room.thoughts == self._settings.thinking_budget
            self.answer.cause = THINKING_BUDGET if as_asked else THINKING_LIMIT
        self._skip_to_the_answer()

    def _gap_is_known(self) -> bool:
        """Where the prompt ends in a closer, the model may still want its own line breaks."""
        return bool(self._form.header.strip()) or self._is_after_a_space()

    def _is_after_a_space(self) -> bool:
        return self._vocabulary.piece(self.sequence.tokens[-1])[-1:].isspace()

    def _skip_to_the_answer(self) -> None:
        """Write the template's own markers from here to the answer. They count as no output."""
        reply = self._reply
        lead = self._form.lead_to_answer(reply.phase)
        if self._header_start:
            self.sequence.rewind(self._header_start[0])
        elif reply.phase is Phase.GAP and reply.has_thought:
            lead = reply.rest_of_the_header()
        self._header_start = None
        self._extend(self._vocabulary.tokenize_within(lead, control=True))
        reply.close_thoughts()
        if self.sequence.generated >= self._room.most and lead:
            self._finish("length")
        elif reply.phase is Phase.ANSWERING:
            self._begin_answer()

    def _begin_answer(self) -> None:
        """Where a constraint starts to apply."""

    def _next_token(self, logits: Floats) -> int:
        token = self._pick(self._biased(logits))
        if token not in self._vocabulary.end_tokens:
            self._note_logprobs(logits, token)
        return token

    def _biased(self, logits: Floats) -> Floats:
        """A copy, as the log probabilities stay the model's own."""
        if self._bias:
            logits = logits.copy()
            logits[list(self._bias)] += list(self._bias.values())
        return logits

    def _pick(self, logits: Floats) -> int:
        if self._reply.owes_an_answer:
            logits = logits.copy()
            logits[list(self._vocabulary.end_tokens)] = -np.inf
        return self._sampler.sample(logits, None) if self._sampler else int(logits.argmax())

    def _note_logprobs(self, logits: Floats, token: int) -> None:
        if self.answer.logprobs is None:
            return
        logprobs = log_softmax(logits)

        def entry(token: int) -> dict[str, Any]:
            text = self._vocabulary.piece(token).decode(errors="backslashreplace")
            return {"token": text, "logprob": float(logprobs[token])}

        top = likeliest(logits, self._settings.logprobs or 0)
        self.answer.logprobs.append({**entry(token), "top": [entry(other) for other in top]})

    def _finish(self, reason: Literal["stop", "length"]) -> None:
        answer, reply = self.answer, self._reply
        reply.finish()
        self.done, answer.finish_reason = True, reason
        answer.output, answer.reasoning = reply.answer, self._reasoning()
        if reason == "length" and not answer.output and reply.has_thought:
            self._fail_as_cut_off("before the model had answered")

    def _reasoning(self) -> str | None:
        reasoning = self._reply.reasoning
        return (reasoning or None) if self._settings.thinking is False else reasoning

    def _fail_as_cut_off(self, when: str) -> None:
        answer = self.answer
        limit = "max_tokens" if answer.output_tokens == answer.max_tokens else "the context"
        reached = f"; it reached {limit}" if answer.finish_reason == "length" else ""
        self.fail(CUT_OFF, f"the answer ended after {answer.output_tokens} tokens, {when}{reached}")
