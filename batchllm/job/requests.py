"""Rows to requests: render the messages, and hash them into the request's key."""

import hashlib
import json
import re
from collections.abc import Sequence

import orjson

from batchllm.errors import RowError
from batchllm.job import openai_lines
from batchllm.job.jinja import is_missing
from batchllm.job.messages import Message, row_messages
from batchllm.job.tasks import Task
from batchllm.job.templates import Template
from batchllm.records import (
    Answer,
    Extras,
    Image,
    Modelfile,
    RequestBatch,
    Row,
    RowBatch,
    Settings,
    Span,
)

# An earlier step's finish reason (None while it is pending), and its answer.
Earlier = dict[str, tuple[str | None, object]]
_OWN_PROMPT = Template("{{ prompt }}")
_NO_ANSWERS: Row = {}
# Only the worker knows the vocabulary. Where this matches, it is told which text is the row's.
_MAY_BE_A_CONTROL_TOKEN = re.compile(r"<[^\s<>]+>|\[[^\s\[\]]+\]|[\[\]]\S*~\S*[\[\]]")


class Renderer:
    def __init__(self, task: Task, keep: list[str] | None = None) -> None:
        self._task, self._step, self._keep = task, task.step, keep
        self._modelfile = task.modelfile if isinstance(task.modelfile, Modelfile) else None
        templates = [template for template in (task.step.system, task.step.prompt) if template]
        instructions = [
            text for template in templates for text in (*template.literals, *template.constants)
        ]
        instructions += [self._modelfile.system] if self._modelfile else []
        has_markers = any(map(_MAY_BE_A_CONTROL_TOKEN.search, instructions))
        self._marks_rows = task.settings.raw or task.settings.truncate or has_markers
        self._needs_origins = bool(task.step.reads) and task.settings.is_random
        self.head = self._constant_head()
        self._head_bytes = self.head.encode()
        self._head_hash = hashlib.sha256(self._head_bytes)

    def _constant_head(self) -> str:
        """A long instruction is hashed, stored and sorted once, not once for each row."""
        system, prompt = self._step.system, self._step.prompt
        if not prompt or self._modelfile:
            return ""
        messages = [{"role": "system", "content": system.lead}] if system else []
        if not system or system.is_constant:
            messages.append({"role": "user", "content": prompt.lead})
        return orjson.dumps(messages).decode().removesuffix('"}]')

    def render(self, batch: RowBatch, earlier: Sequence[Earlier] = ()) -> RequestBatch:
        """`earlier` has an entry for each row and sample if the step reads others."""
        requests = RequestBatch()
        samples = self._task.samples
        for index, row in enumerate(batch.rows):
            if self._needs_origins:
                values = json.dumps([row.get(name) for name in self._step.columns], default=str)
                requests.origins += [hashlib.sha256(values.encode()).digest()[:16]] * samples
            for entry in range(index * samples, (index + 1) * samples):
                try:
                    self._add(requests, batch, index, earlier[entry] if earlier else {})
                except RowError as error:
                    place = f"{batch.sources[index]}:{batch.lines[index]}"
                    message = self._discreet(str(error), batch, index)
                    answer = Answer("error").fail(error.cause, f"{place}: {message}")
                    # The same fault in the same row is the same failure, wherever the row moves.
                    _settle(requests, answer, f"{error} {row!r}")
        return requests

    def _discreet(self, message: str, batch: RowBatch, index: int) -> str:
        """Errors reach the results, the report and cron's mail, where only `keep` belongs."""
        if self._keep is None:
            return message
        if index in batch.malformed:
            return batch.problem(index, quoting=False)
        for name, value in batch.rows[index].items():
            for text in _texts_in(value) if name not in self._keep else ():
                message = message.replace(text, f"<{name}>") if len(text) > 3 else message
        return message

    def _add(self, requests: RequestBatch, batch: RowBatch, index: int, earlier: Earlier) -> None:
        if index in batch.malformed:
            raise RowError("malformed line", batch.problem(index, quoting=True))
        row, answers = batch.rows[index], _NO_ANSWERS
        if earlier:
            for name, (reason, _) in earlier.items():
                if reason == "error":
                    raise RowError("earlier step", f"it needs the step '{name}', which failed")
            if any(reason is None for reason, _ in earlier.values()):
                return _settle(requests, None, "waiting")
            answers = {name: value for name, (_, value) in earlier.items()}
        for condition in self._step.conditions:
            if not condition.holds(row, answers):
                return _settle(requests, Answer("skipped"), "skipped")
        try:
            messages, spans, settings = self._messages(row, answers)
        except RowError as error:
            skipped = any(reason == "skipped" for reason, _ in earlier.values())
            if skipped and error.cause == "missing value":
                return _settle(requests, Answer("skipped"), "skipped")
            raise
        images = self._images(batch, index) if self._step.keys.images else ()
        if not images and not _last_text(messages).strip():
            raise RowError("missing value", "the prompt is empty; use `when:` to skip such rows")

        try:
            whole = orjson.dumps(messages, default=str)
        except TypeError as error:
            raise RowError("bad messages", f"the messages cannot be used: {error}") from error
        assert whole.startswith(self._head_bytes)
        tail, digest = whole[len(self._head_bytes) :], self._head_hash.copy()
        digest.update(tail)
        if self._needs_origins:
            digest.update(requests.origins[-1])
        if spans is not None or images or settings:
            requests.extras[len(requests.hashes)] = Extras(spans, images, settings)
            for image in images:
                digest.update(image.digest.encode())
            if settings and settings.shaping() != self._task.settings.shaping():
                digest.update(json.dumps(settings.shaping(), sort_keys=True).encode())
        requests.hashes.append(digest.digest()[:16])
        requests.tails.append(tail.decode())
        return None

    def _messages(
        self, row: Row, answers: Row
    ) -> tuple[list[Message], tuple[Span, ...] | None, Settings | None]:
        system, prompt = self._step.system, self._step.prompt
        own: list[Message] = []
        settings = None
        if not prompt:
            if openai_lines.is_line(row):
                own, settings = openai_lines.read_line(row, self._task.settings)
                system = None if settings.raw else system
            elif not is_missing(row.get("messages")) and row["messages"] != "":
                own = row_messages(row["messages"])
                if len(own) > 1 and (self._step.keys.raw or self._step.keys.task == "embed"):
                    raise RowError("bad messages", "`raw` and `task: embed` take one text")
            else:
                prompt = _OWN_PROMPT
            if own and own[0]["role"] == "system":
                system = None

        is_raw = (settings or self._task.settings).raw
        marks = self._marks_rows or is_raw
        # Each message, and the stretches of it that are the row's.
        parts: list[tuple[Message, list[tuple[int, int]]]] = []
        for role, template in (("system", system), ("user", prompt)):
            if template and marks:
                content, marked = template.render_marked(row, answers)
                parts.append(({"role": role, "content": content}, marked))
            elif template:
                parts.append(({"role": role, "content": template.render(row, answers)}, []))
        parts += ((message, [(0, len(message["content"]))]) for message in own)
        if self._modelfile and not is_raw:
            if self._modelfile.system and parts[0][0]["role"] != "system":
                parts.insert(0, ({"role": "system", "content": self._modelfile.system}, []))
            start = int(parts[0][0]["role"] == "system")
            parts[start:start] = [(message, []) for message in self._modelfile.messages]

        messages = [message for message, _ in parts]
        if not marks:
            return messages, None, settings
        spans = tuple(
            # A row's own system message is an instruction, and those are never cut.
            Span(index, start, end, not (own and message in own and message["role"] == "system"))
            for index, (message, marked) in enumerate(parts)
            for start, end in marked
        )
        return messages, spans, settings

    def _images(self, batch: RowBatch, index: int) -> tuple[Image, ...]:
        images: list[Image] = []
        for column in self._step.keys.images:
            found = batch.images[index].get(column, f"no value for '{column}'")
            if isinstance(found, str):
                raise RowError("image", found)
            images += found
        return tuple(images)


def _texts_in(value: object) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts_in(item)]
    return [] if value is None else [str(value)]


def _last_text(messages: list[Message]) -> str:
    """An empty assistant's turn at the end only says whose turn it is."""
    is_blank_turn = messages[-1]["role"] == "assistant" and not messages[-1]["content"]
    return str(messages[-2 if is_blank_turn and len(messages) > 1 else -1]["content"])


def _settle(requests: RequestBatch, answer: Answer | None, identity: str) -> None:
    requests.settled[len(requests.hashes)] = answer
    requests.hashes.append(hashlib.sha256(b"!" + identity.encode(errors="replace")).digest()[:16])
    requests.tails.append("")
