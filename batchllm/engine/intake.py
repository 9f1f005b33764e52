"""Turns a request into the work that answers it."""

from dataclasses import replace
from datetime import datetime
from functools import lru_cache, partial
from typing import NamedTuple

import orjson

from batchllm.engine.constraints import CompiledConstraint
from batchllm.engine.generation import Generation
from batchllm.engine.guided import GuidedGeneration
from batchllm.engine.labelling import WANTED_TOKENS, Labelling, margin_for
from batchllm.engine.labels import LabelTree
from batchllm.engine.llama.model import Model
from batchllm.engine.llama.vision import Projector
from batchllm.engine.pairs import PairEncoder
from batchllm.engine.prompts import Prompt, PromptEncoder
from batchllm.engine.replies.format import Phase
from batchllm.engine.room import Room, room_for
from batchllm.engine.scheduler import Limits
from batchllm.engine.work import Embedding, Scoring, Work
from batchllm.errors import ModelError, RowError
from batchllm.records import Answer, Constraint, Request, Settings
from batchllm.sizing import Thinking

_EXPLANATIONS = 20  # more would spoil the estimate of `try`


class Refusal(NamedTuple):
    ticket: int
    answer: Answer


class Outline(NamedTuple):
    prompt: Prompt
    room: int  # for its answer
    slots: int


class Intake:
    def __init__(
        self,
        model: Model,
        steps: list[Settings],
        today: datetime,
        limits: Limits,
        projector: Projector | None = None,
    ) -> None:
        self._model, self._steps, self._today = model, steps, today
        self._limits, self._projector = limits, projector
        self._encoders: dict[object, PromptEncoder] = {}
        self._compiled = lru_cache(maxsize=64)(self._compile)
        self._tree = lru_cache(maxsize=256)(self._new_tree)  # each row may have its own choices
        self._explanations = iter(range(_EXPLANATIONS))

    def check(self) -> None:
        """Find what would fail every row: a broken chat template or constraint."""
        for settings in self._steps:
            self._encoder_for(settings)
            try:
                if settings.constraint and "<" in settings.constraint.grammar:
                    self._compiled(settings.constraint)  # it may name this model's special tokens
            except RowError as error:
                raise ModelError(f"With {self._model.path}, {error}") from error

    def _encoder_for(self, settings: Settings) -> PromptEncoder:
        key = (settings.task, settings.raw, settings.chat_template, settings.template_args)
        thinking = (settings.thinking, settings.reasoning_effort)
        if (key, thinking) not in self._encoders:
            encoder = PairEncoder if settings.kind.takes_a_query else PromptEncoder
            self._encoders[key, thinking] = encoder(self._model, settings, self._today)
        return self._encoders[key, thinking]

    def _settings_of(self, request: Request) -> Settings:
        own, step = request.extras.settings, self._steps[request.step]
        return replace(own, explains=True) if own and step.explains else own or step

    def accept(self, request: Request) -> Work | Refusal:
        settings = self._settings_of(request)
        answer = Answer(
            "stop", max_tokens=settings.max_tokens, context_tokens=self._model.context_tokens
        )
        try:
            return self._work(request, settings, answer)
        except RowError as error:
            answer.cached_tokens = 0
            return Refusal(request.ticket, answer.fail(error.cause, str(error)))

    def outline(self, request: Request) -> Outline | None:
        """What a request would take, if it can run.

        Unlike `accept`, this compiles no constraint, which takes a good part of a second.
        """
        settings = self._settings_of(request)
        context = self._model.context_tokens
        try:
            prompt = self._prompt(request, settings, Answer("stop", context_tokens=context))
        except RowError:
            return None
        if not settings.kind.writes_text:
            return Outline(prompt, 0, 1)
        room = self._room(settings, prompt)
        labels = self._labels(settings)
        backtracks = labels is not None and labels.backtracks(margin_for(settings))
        has_snapshot = backtracks and len(prompt.tokens) + room.expected >= self._model.window
        return Outline(prompt, room.expected, 1 + has_snapshot)

    def thinking(self, settings: Settings) -> Thinking | None:
        """How the model will think on an ordinary row, if at all."""
        if not settings.kind.writes_text:
            return None
        encoder = self._encoder_for(settings)
        prompt = encoder.encode([{"role": "user", "content": "?"}], None, [])
        if not encoder.template or not self._will_think(settings, prompt):
            return None
        is_certain = prompt.phase is Phase.THINKING or encoder.template.has_a_switch
        return Thinking(self._room(settings, prompt).thoughts, is_certain)

    def _will_think(self, settings: Settings, prompt: Prompt) -> bool:
        template = self._encoder_for(settings).template
        if not template or not prompt.form.closing or not prompt.form.expected:
            return False
        may_open = prompt.phase is Phase.START and not template.is_switched_off
        return settings.thinking is not False and (may_open or prompt.phase is Phase.THINKING)

    def _new_tree(self, constraint: Constraint, after_a_space: bool) -> LabelTree:
        """After `Label:` a model writes " yes", and knows next to nothing about "yes"."""
        vocabulary, spellings = self._model.vocabulary, dict(constraint.spellings)
        if vocabulary.starts_with_a_space or not after_a_space:
            spellings = {f" {text}": label for text, label in spellings.items()} | spellings
        return LabelTree(list(spellings.items()), vocabulary)

    def _labels(self, settings: Settings) -> LabelTree | None:
        constraint = settings.constraint
        return self._tree(constraint, False) if constraint and constraint.choices else None

    def _room(self, settings: Settings, prompt: Prompt) -> Room:
        free = self._model.context_tokens - len(prompt.tokens)
        is_answering = prompt.phase is Phase.ANSWERING
        markers = 0 if is_answering else self._encoder_for(settings).marker_tokens
        label = labels.depth if (labels := self._labels(settings)) else None
        room = room_for(settings, free, markers, label, self._will_think(settings, prompt))
        if label and settings.explains:
            room = room._replace(most=max(room.most, WANTED_TOKENS))
        return room

    def _prompt(self, request: Request, settings: Settings, answer: Answer) -> Prompt:
        messages = orjson.loads(request.messages)
        spans, images, _ = request.extras
        if images and not self._projector:
            raise RowError(
                "image", "the row has an image, and the model needs an `mmproj` to see it"
            )
        pictures = [self._projector.open(image) for image in images if self._projector]
        try:
            encoder = self._encoder_for(settings)
        except ModelError as error:  # the job's own settings have passed `check`
            raise RowError("chat template", str(error)) from error
        prompt = encoder.encode(messages, spans, pictures)
        answer.prompt_tokens = length = len(prompt.tokens)
        context = answer.context_tokens
        if settings.truncate and length > (limit := context - settings.answer_room(context)):
            answer.truncated = True
            if not (shorter := encoder.encode_within(limit, messages, spans, pictures)):
                raise RowError(
                    "too long",
                    f"the prompt has {length} tokens, and cutting the row's text does not bring "
                    f"it down to the {limit} that the model has room for; shorten the instructions",
                )
            prompt, answer.prompt_tokens = shorter, len(shorter.tokens)
        elif length + settings.kind.writes_text > context:
            raise RowError(
                "too long",
                f"the prompt has {length} tokens and the model's context holds {context}; "
                "cut it into items with `each: text | chunks(4000)`, or set `truncate: true`",
            )
        if not prompt.tokens or prompt.tokens[-1] < 0:
            raise RowError("empty prompt", "the prompt has no text")
        return prompt

    def _work(self, request: Request, settings: Settings, answer: Answer) -> Work:
        self._check_against_the_model(settings)
        prompt = self._prompt(request, settings, answer)
        answer.cached_tokens = len(prompt.tokens)
        if not settings.kind.writes_text:
            self._check_fit(prompt, 0)
            if settings.kind.gives_vectors:
                return Embedding(request, answer, prompt, settings)
            return Scoring(request, answer, prompt, self._model.scores_with_a_sigmoid)
        room = self._room(settings, prompt)
        self._check_fit(prompt, room.expected)
        room = room.within(self._limits.cells - len(prompt.tokens))
        common = (request, answer, prompt, room, settings, self._model.vocabulary)
        constraint = settings.constraint
        if not constraint:
            work = Generation(*common)
        elif constraint.choices:
            work = Labelling(partial(self._tree, constraint), self._explanations, *common)
        else:
            work = GuidedGeneration(self._compiled(constraint), *common)
        work.start()
        return work

    def _check_against_the_model(self, settings: Settings) -> None:
        size, width = self._model.vocabulary.size, self._model.embedding_width
        for token, _ in settings.logit_bias:
            if not 0 <= token < size:
                raise RowError(
                    "unsupported setting",
                    f"`logit_bias` names the token {token}, and this model's ids go from 0 to "
                    f"{size - 1}; take the ids from its own tokenizer",
                )
        if (settings.dimensions or 0) > width:
            raise RowError(
                "unsupported setting",
                f"`dimensions` is {settings.dimensions}, and this model's embeddings have {width}",
            )

    def _check_fit(self, prompt: Prompt, room: int) -> None:
        length, cells, batch = len(prompt.tokens), self._limits.cells, self._limits.batch_tokens
        if length + room > cells:
            raise RowError(
                "out of memory",
                f"the row needs {length + room} tokens of cache ({length} for its prompt) and "
                f"memory allows {cells}; lower `max_tokens`, or give the job more memory",
            )
        if prompt.largest_block > batch:
            raise RowError(
                "out of memory",
                f"the row needs {prompt.largest_block} tokens in one batch and memory allows "
                f"{batch}; give the job more memory",
            )

    def _compile(self, constraint: Constraint) -> CompiledConstraint:
        return CompiledConstraint(constraint, self._model.vocabulary.guidance)
