"""Rows to requests: render the messages, and hash them into the request's key."""

import hashlib
import json
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import orjson

from batchllm.errors import RowError
from batchllm.job import openai_lines
from batchllm.job.conditions import Condition
from batchllm.job.grammars import constraint_for_labels
from batchllm.job.items import ITEM_VARIABLES
from batchllm.job.messages import Message
from batchllm.job.tasks import Task
from batchllm.pipeline.messages import Asked, MessageMaker
from batchllm.pipeline.repeats import origin_of
from batchllm.pipeline.request_files import Kind, RequestBatch
from batchllm.records import Answer, Extras, Image, Row, RowBatch
from batchllm.texts import is_missing

# An earlier step's finish reason (None while it is pending), and its answer.
Earlier = dict[str, tuple[str | None, object]]
_NO_EARLIER: Earlier = {}
_NO_ANSWERS: Row = {}
_BATCH_CHARACTERS = 8 << 20


def constant_head(task: Task) -> str:
    """Instructions and examples are hashed, stored and sorted once, not once for each row."""
    messages = MessageMaker(task).lead()
    return orjson.dumps(messages).decode().removesuffix('"}]') if messages else ""


class Renderer:
    def __init__(
        self,
        task: Task,
        keep: list[str] | None,
        shows_items: bool,
        write: Callable[[RequestBatch], None],
    ) -> None:
        self._task, self._step, self._keep = task, task.step, keep
        self._shows_items, self._write = shows_items, write
        self._messages = MessageMaker(task).messages
        self._needs_origins = bool(task.step.prompt_reads) and task.settings.is_random
        self._head = constant_head(task).encode()
        self._head_hash = hashlib.sha256(self._head)
        on_items = [
            c for c in task.step.conditions if task.step.each and c.names & {*ITEM_VARIABLES}
        ]
        self._item_conditions = on_items
        self._row_conditions = [c for c in task.step.conditions if c not in on_items]
        self._requests, self._size = RequestBatch(), 0
        self._origin = b""  # of the row at hand
        self._seen = Counter[bytes]()  # the requests of the cell at hand

    def add(self, batch: RowBatch, earlier: Sequence[Earlier] = ()) -> None:
        """`earlier` has an entry for each row and sample if the step reads others."""
        samples, check = self._task.samples, self._step.check
        for index, row in enumerate(batch.rows):
            if self._needs_origins:
                self._origin = origin_of(row, self._step)
            if check:
                self._note_row(check, row)
            for cell in range(index * samples, (index + 1) * samples):
                before = earlier[cell] if earlier else _NO_EARLIER
                try:
                    self._add_cell(batch, index, before)
                except RowError as error:
                    self._add_failure(error, batch, index, before)
        self._flush()

    def _flush(self) -> None:
        if self._requests.hashes:
            self._write(self._requests)
        self._requests, self._size = RequestBatch(), 0

    def _note_row(self, check: Condition, row: Row) -> None:
        values = row if check.reads_whole_row else {n: row.get(n) for n in check.variables}
        self._requests.row_values[len(self._requests.hashes)] = pickle.dumps(values)

    def _add_cell(self, batch: RowBatch, index: int, earlier: Earlier) -> None:
        if index in batch.malformed:
            raise RowError(batch.causes[index], batch.problem(index, quoting=True))
        row, answers = batch.rows[index], _NO_ANSWERS
        if earlier:
            for name, (reason, _) in earlier.items():
                if reason == "error":
                    raise RowError("earlier step", f"it needs the step '{name}', which failed")
            if any(reason is None for reason, _ in earlier.values()):
                return self._settle(Kind.WAITING, None, "waiting")
            answers = {name: value for name, (_, value) in earlier.items()}
        for condition in self._row_conditions:
            if not condition.holds(row, answers):
                return self._skip()
        if not (self._step.prompt or self._step.query) and openai_lines.is_line(row):
            return self._add_line(batch, index, answers)
        if not self._step.each:
            return self._add_request(batch, index, answers)
        if not (items := self._step.each.items(row, answers)):
            return self._settle(Kind.NO_ITEMS, None, "no items")
        self._seen.clear()
        for number, item in enumerate(items):
            try:
                self._add_item(batch, index, answers | {"item": item, "item_index": number})
            except RowError as error:
                self._add_failure(error, batch, index, earlier, item)
            if self._size > _BATCH_CHARACTERS:  # each item's prompt may hold the whole row
                self._flush()
        return None

    def _add_line(self, batch: RowBatch, index: int, answers: Row) -> None:
        """A line that asks for several answers has an item for each text and choice.

        Its choices are identical requests, so each is a sample of its own if they are sampled.
        """
        chats, choices, settings = openai_lines.read_line(batch.rows[index], self._task.settings)
        if len(chats) == choices == 1:
            return self._add_request(batch, index, answers, Asked(chats[0], settings))
        if self._step.name:
            raise RowError(
                "unsupported setting", "`n` above 1 and several texts need a job without `steps`"
            )
        shows_texts = len(chats) > 1 and (self._keep is None or "body" in self._keep)
        for number, (chat, choice) in enumerate(product(chats, range(choices))):
            requests, at = self._requests, len(self._requests.hashes)
            requests.item_indexes[at], requests.choices[at] = number, choice
            if shows_texts:
                requests.items[at] = json.dumps(chat.messages[0]["content"], ensure_ascii=False)
            try:
                self._add_request(batch, index, answers, Asked(chat, settings))
            except RowError as error:
                self._add_failure(error, batch, index, _NO_EARLIER)
            if self._size > _BATCH_CHARACTERS:
                self._flush()
        return None

    def _add_item(self, batch: RowBatch, index: int, values: Row) -> None:
        at, item = len(self._requests.hashes), values["item"]
        self._requests.item_indexes[at] = values["item_index"]
        if self._shows_items:
            self._requests.items[at] = json.dumps(item, ensure_ascii=False, default=str)
        holds = (condition.holds(batch.rows[index], values) for condition in self._item_conditions)
        # A model would make up an answer about a blank page, unless it sees its image.
        is_blank = isinstance(item, str) and not item.strip() and not self._step.keys.images
        if is_missing(item) or is_blank or not all(holds):
            return self._skip()
        return self._add_request(batch, index, values)

    def _add_failure(
        self, error: RowError, batch: RowBatch, index: int, earlier: Earlier, item: object = None
    ) -> None:
        lacks_a_skipped = any(reason == "skipped" for reason, _ in earlier.values())
        if lacks_a_skipped and error.cause == "missing value":
            return self._skip()
        place = f"{batch.sources[index]}:{batch.lines[index]}"
        message = self._discreet(str(error), batch, index, item)
        answer = Answer("error").fail(error.cause, f"{place}: {message}")
        # The same fault in the same row is the same failure, wherever the row moves.
        return self._settle(Kind.SETTLED, answer, f"{error} {batch.rows[index]!r}")

    def _skip(self) -> None:
        self._settle(Kind.SETTLED, Answer("skipped"), "skipped")

    def _settle(self, kind: Kind, answer: Answer | None, identity: str) -> None:
        requests, digest = self._requests, hashlib.sha256(b"!" + identity.encode(errors="replace"))
        requests.settled[len(requests.hashes)] = (kind, answer)
        requests.hashes.append(digest.digest()[:16])
        requests.tails.append("")

    def _discreet(self, message: str, batch: RowBatch, index: int, item: object) -> str:
        """Errors reach the results, the report and cron's mail, where only `keep` belongs."""
        if self._keep is None:
            return message
        if index in batch.malformed:
            return batch.problem(index, quoting=False)
        hidden = [
            (name, value) for name, value in batch.rows[index].items() if name not in self._keep
        ]
        for name, value in [*hidden, ("item", item)]:
            for text in _texts_in(value):
                message = message.replace(text, f"<{name}>") if len(text) > 3 else message
        return message

    def _add_request(
        self, batch: RowBatch, index: int, answers: Row, asked: Asked | None = None
    ) -> None:
        row, settings, after = batch.rows[index], asked.settings if asked else None, ""
        if choices_from := self._step.choices_from:
            row = choices_from.decoded(row)
            choices = choices_from.read(row, answers)
            constraint = constraint_for_labels(list(choices), self._step.keys.multiple)
            settings = replace(settings or self._task.settings, constraint=constraint)
            after = self._step.after_the_prompt(choices)
        messages, spans, inline = self._messages(row, answers, asked, after)
        images = self._images(batch, index, answers) if self._step.keys.images else ()
        for place, data, image_digest in inline:  # the writer finds them a file
            images += (Image("", image_digest, place=place),)
            self._requests.image_bytes[image_digest] = data
        if not images and not _last_text(messages).strip():
            raise RowError("missing value", "the prompt is empty; use `when:` to skip such rows")

        try:
            whole = orjson.dumps(messages, default=str)
        except TypeError as error:
            raise RowError("bad messages", f"the messages cannot be used: {error}") from error
        assert whole.startswith(self._head)
        requests, tail, digest = self._requests, whole[len(self._head) :], self._head_hash.copy()
        digest.update(tail)
        if self._needs_origins:
            digest.update(self._origin)
            if self._step.each:  # repeats are counted by the row, so its equal items need a number
                self._seen[key := digest.digest()] += 1
                digest.update(b"%d" % self._seen[key])
        if check := self._step.check:
            values = {name: value for name, value in answers.items() if name in check.names}
            requests.values[len(requests.hashes)] = pickled = pickle.dumps(values)
            self._size += len(pickled)
        if spans is not None or images or settings:
            requests.extras[len(requests.hashes)] = Extras(spans, images, settings)
            for image in images:
                digest.update(image.key.encode())
                digest.update(b"@%d:%d;" % image.place if image.place else b"")
            if settings and settings.shaping() != self._task.settings.shaping():
                digest.update(json.dumps(settings.shaping(), sort_keys=True).encode())
        requests.hashes.append(digest.digest()[:16])
        requests.tails.append(tail.decode())
        self._size += len(tail)

    def _images(self, batch: RowBatch, index: int, values: Row) -> tuple[Image, ...]:
        images: list[Image] = []
        for column in self._step.image_columns:
            found = batch.images[index].get(column, f"no value for '{column}'")
            if isinstance(found, str):
                raise RowError("image", found)
            if column == self._step.each_column:  # an item gets only its own
                at = values["item_index"]
                if at >= len(found):
                    raise RowError("image", f"'{column}' has no image for this item")
                found = [found[at]]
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
