"""Generate one answer, token by token."""

import codecs
import hashlib
from typing import Any

import numpy as np

from batchllm.engine.constraints import CompiledConstraint, Indices
from batchllm.engine.llama.context import Floats
from batchllm.engine.llama.sampler import Sampler
from batchllm.engine.llama.vocabulary import Vocabulary
from batchllm.engine.logits import likeliest, log_softmax
from batchllm.engine.prompts import Prompt
from batchllm.engine.sequence import Run
from batchllm.engine.thinking import Markers, Phase, first_phase
from batchllm.engine.work import Work
from batchllm.records import Answer, Key, Request, Settings


def seed_for(key: Key) -> int:
    """From the key alone, so that no slot, worker or shard changes it."""
    digest = hashlib.sha256(f"{key.setup} {key.request.hex()} {key.repeat} {key.sample}".encode())
    return int.from_bytes(digest.digest()[:4]) >> 1  # all ones would mean "pick any seed"


class Generation(Work):
    def __init__(
        self,
        request: Request,
        answer: Answer,
        prompt: Prompt,
        room: int,
        settings: Settings,
        vocabulary: Vocabulary,
        constraint: CompiledConstraint | None,
        markers: Markers | None,
    ) -> None:
        super().__init__(request, answer)
        self._settings, self._vocabulary, self._markers = settings, vocabulary, markers
        self._guide = constraint.guide() if constraint else None
        self._spellings = constraint.spellings if constraint else {}
        self._stops = [stop.encode() for stop in settings.stop]
        self._text = bytearray()
        self._confidence = 1.0
        self._scanned: int | None = None
        self._sampler = None
        if settings.is_random or settings.sampling.penalized:
            self._sampler = Sampler(settings.sampling, seed_for(request.key), vocabulary.size, room)
        if settings.logprobs is not None:
            answer.logprobs = []

        self._phase = first_phase(markers, prompt.ending)
        self._room = room
        self._sequence = self.start(prompt, len(prompt.tokens) + room)
        self._take_forced()
        if self.done:
            self.unsubmitted.clear()

    def prepare(self) -> None:
        # A greedy row mostly needs no mask.
        if self._guide and self._sampler and self._phase is Phase.ANSWERING:
            self._guide.prepare()

    def scan(self, run: Run, outputs: Floats) -> None:
        # Choices need no scan, and all rows share their states.
        constraint, phase = self._settings.constraint, self._phase
        if (
            not constraint
            or phase is Phase.THINKING
            or (phase is Phase.ANSWERING and not constraint.choices)
        ):
            self._scanned = self._next_token(outputs[0])

    def read(self, run: Run, outputs: Floats) -> bool:
        logits = outputs[0]
        if self._phase is Phase.UNDECIDED and self._settings.constraint:
            assert self._markers
            opening = self._vocabulary.tokenize(self._markers.opener, control=True)
            if logits.argmax() == opening[0]:
                for token in opening:
                    self._append(token)
                return self.done
            self._phase = Phase.ANSWERING
            self._begin_answer()
            if self.done or self.unsubmitted or len(self._sequence.tokens) > run.end:
                return self.done
        token = self._next_token(logits) if self._scanned is None else self._scanned
        self._scanned = None
        if token in self._vocabulary.end_tokens:
            self.answer.output_tokens += 1
            self._finish("stop")
            return True
        thinking = self._phase is Phase.THINKING
        if self._guide and not thinking:
            self._guide.take(token)
        self._append(token)
        if thinking and self._phase is Phase.ANSWERING and self._settings.constraint:
            assert self._markers
            for token in self._vocabulary.guidance.tokenize_str(self._markers.gap):
                self._append(token)
            self._text.clear()
            self._begin_answer()
        else:
            self._take_forced()
        return self.done

    def _begin_answer(self) -> None:
        """Called where a constraint starts to apply, after any thoughts."""
        self._take_forced()

    def _next_token(self, logits: Floats) -> int:
        token = self._pick(logits)
        if self.answer.logprobs is not None and token not in self._vocabulary.end_tokens:
            self.answer.logprobs.append(self._logprobs(logits, token))
        return token

    def _pick(self, logits: Floats) -> int:
        guide = self._guide if self._phase is Phase.ANSWERING else None
        if guide and (outcomes := guide.outcomes()) is not None:
            return self._pick_towards_a_choice(logits, guide.allowed(), outcomes)
        if self._sampler:
            return self._sampler.sample(logits, guide.allowed() if guide else None)
        best = int(logits.argmax())
        # Checking one token is far cheaper than a mask, and the model mostly complies.
        if not guide or (best not in self._vocabulary.silent and guide.allows(best)):
            return best
        allowed = guide.allowed()
        return int(allowed[logits[allowed].argmax()])

    def _pick_towards_a_choice(self, logits: Floats, allowed: Indices, outcomes: Indices) -> int:
        """A choice's probability is spread over tokens such as `Neg`, `N` and `negative`."""
        odds = np.exp(logits[allowed] - logits[allowed].max())
        totals = np.bincount(outcomes, odds)
        if self._sampler and self._settings.is_random:
            at = int(np.searchsorted(allowed, self._sampler.sample(logits, allowed)))
        else:
            at = int((odds * (outcomes == totals.argmax())).argmax())
        self._confidence *= float(totals[outcomes[at]] / totals.sum())
        return int(allowed[at])

    def _take_forced(self) -> None:
        if self.done or not self._guide or self._phase is not Phase.ANSWERING:
            return
        # A forced token has a log probability only if the model is run for it.
        forced = self._guide.take_forced() if self.answer.logprobs is None else []
        for index, token in enumerate(forced):
            self._append(token, ahead=index < len(forced) - 1)
        if not self.done and self._guide.must_end():
            self._finish("stop")

    def _append(self, token: int, ahead: bool = False) -> None:
        """`ahead` says that the guide has already taken tokens after this one."""
        if self.done:
            return
        self._sequence.extend([token])
        self.answer.output_tokens += 1
        if self._sampler:
            self._sampler.accept(token)
        piece = self._vocabulary.piece(token)
        if token in self._vocabulary.silent and not self._is_in_a_marker(piece):
            piece = b""
        self._text += piece
        if self._phase is not Phase.ANSWERING:
            self._follow_thoughts(len(piece))
        elif self._stops and self._cut_at_stop(len(piece)):
            self._finish("stop")
        if not self.done and self.answer.output_tokens >= self._room:
            guide = self._guide if self._phase is Phase.ANSWERING and not ahead else None
            if guide and guide.must_end():
                self._finish("stop")
            else:
                self._finish("length", whole=bool(guide and guide.can_end()))

    def _is_in_a_marker(self, piece: bytes) -> bool:
        markers = self._markers if self._phase is not Phase.ANSWERING else None
        return any(piece in marker.encode() for marker in markers or ())

    def _follow_thoughts(self, added: int) -> None:
        assert self._markers
        opener, closer, _, instead = (marker.encode() for marker in self._markers)
        if self._phase is Phase.UNDECIDED:
            start = bytes(self._text.lstrip())
            if start.startswith(opener):
                self._phase, self._text = Phase.THINKING, bytearray(start[len(opener) :])
            elif instead and start == instead:
                self._phase, self._text = Phase.ANSWERING, bytearray()
            elif not opener.startswith(start) and not instead.startswith(start):
                self._phase = Phase.ANSWERING
                if self._cut_at_stop(len(self._text)):
                    self._finish("stop")
        elif (end := self._text.find(closer, -added - len(closer))) >= 0:
            self.answer.reasoning = _decode(self._text[:end]).strip()
            self._phase, self._text = Phase.ANSWERING, self._text[end + len(closer) :]

    def _cut_at_stop(self, added: int) -> bool:
        # The blank lines after the thoughts are not part of the answer.
        skipped = len(self._text) - len(self._text.lstrip()) if self._thought() else 0
        found = [
            at
            for stop in self._stops
            if (at := self._text.find(stop, max(skipped, len(self._text) - added - len(stop)))) >= 0
        ]
        if found:
            del self._text[min(found) :]
        return bool(found)

    def _thought(self) -> bool:
        return self.answer.reasoning is not None

    def _logprobs(self, logits: Floats, token: int) -> dict[str, Any]:
        logprobs = log_softmax(logits)

        def entry(token: int) -> dict[str, Any]:
            text = self._vocabulary.piece(token).decode(errors="backslashreplace")
            return {"token": text, "logprob": float(logprobs[token])}

        top = likeliest(logits, self._settings.logprobs or 0)
        return {**entry(token), "top": [entry(other) for other in top]}

    def _finish(self, reason: Any, whole: bool = True) -> None:
        answer, constraint = self.answer, self._settings.constraint
        self.done, answer.finish_reason = True, reason
        text = _decode(self._text)
        if self._phase is Phase.THINKING:
            answer.reasoning, text = text.strip(), ""
        answer.output = text.lstrip() if self._thought() and not constraint else text
        if self._guide:
            self._guide.release()
        if not constraint:
            return
        if not whole or self._phase is not Phase.ANSWERING:
            limit = "max_tokens" if answer.output_tokens == answer.max_tokens else "the context"
            answer.fail(
                "cut off",
                f"the answer ended after {answer.output_tokens} tokens, before it was complete "
                f"under `{constraint.kind}`" + (f"; it reached {limit}" * (reason == "length")),
            )
        elif constraint.choices:
            answer.output = constraint.choices[self._spellings[text]]
            answer.confidence = self._confidence


def _decode(text: bytes | bytearray) -> str:
    """An incremental decoder holds back a last character that was cut in two."""
    return codecs.getincrementaldecoder("utf-8")(errors="replace").decode(text)
