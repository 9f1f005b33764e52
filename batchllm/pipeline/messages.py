"""A row's messages, from the job's templates and codebook, the row's own and a Modelfile's."""

import re
from typing import NamedTuple

from batchllm.errors import RowError
from batchllm.job.messages import Chat, InlineImage, Message, chat_column, chat_in
from batchllm.job.tasks import Task
from batchllm.job.templates import OWN_PROMPT
from batchllm.records import Modelfile, Place, Row, Settings, Span

# Only the worker knows the vocabulary. Where this matches, it is told which text is the row's.
_MAY_BE_A_CONTROL_TOKEN = re.compile(r"<[^\s<>]+>|\[[^\s\[\]]+\]|[\[\]]\S*~\S*[\[\]]")


class Asked(NamedTuple):
    """What one of an OpenAI line's answers is to."""

    chat: Chat
    settings: Settings


class _Part(NamedTuple):
    message: Message
    # Where its text is data and not the job's instructions: start, end, and whether it may be cut.
    stretches: list[tuple[int, int, bool]]

    def followed_by(self, text: str) -> "_Part":
        content = self.message["content"]
        added = (len(content), len(content) + len(text), False)
        return _Part({**self.message, "content": content + text}, [*self.stretches, added])

    def led_by(self, text: str) -> "_Part":
        moved = [(start + len(text), end + len(text), cut) for start, end, cut in self.stretches]
        message = {**self.message, "content": text + self.message["content"]}
        return _Part(message, [(0, len(text), False), *moved])


class MessageMaker:
    def __init__(self, task: Task) -> None:
        self._task, self._step = task, task.step
        # A reranker has its query where a chat has its system message.
        self._first = task.step.query or task.step.system
        self._first_role = "query" if task.step.query else "system"
        modelfile = task.modelfile if isinstance(task.modelfile, Modelfile) else None
        self._default_system = modelfile.system if modelfile else ""
        self._definitions = task.step.definitions
        self._turns = [_Part(message, []) for message in (modelfile.messages if modelfile else [])]
        self._turns += (
            _Part({"role": role, "content": text}, [(start, end, False) for start, end in marked])
            for role, text, marked in task.step.examples
        )
        templates = [template for template in (self._first, task.step.prompt) if template]
        instructions = [
            text for template in templates for text in (*template.literals, *template.constants)
        ]
        instructions.append(self._default_system)
        has_markers = any(map(_MAY_BE_A_CONTROL_TOKEN.search, instructions))
        self._marks_rows = task.settings.raw or task.settings.truncate or has_markers

    def lead(self) -> list[Message]:
        """What every row's messages start with. The last one's text may go on."""
        system, prompt = self._first, self._step.prompt
        if not prompt:
            return []
        if system and not system.is_constant:
            before = f"{self._definitions}\n\n" if self._definitions else ""
            return [{"role": self._first_role, "content": before + system.lead}]
        parts = [_Part({"role": self._first_role, "content": system.lead}, [])] if system else []
        parts.append(_Part({"role": "user", "content": prompt.lead}, []))
        return [part.message for part in self._with_opening(parts, self._task.settings.raw)]

    def messages(
        self, row: Row, answers: Row, asked: Asked | None, after: str = ""
    ) -> tuple[list[Message], tuple[Span, ...] | None, tuple[InlineImage, ...]]:
        """`after` follows the last question."""
        system, prompt = self._first, self._step.prompt
        own: list[Message] = []
        images: tuple[InlineImage, ...] = ()
        is_raw = (asked.settings if asked else self._task.settings).raw
        if not prompt:
            if self._step.query:
                prompt = OWN_PROMPT
            elif asked:
                own, images = asked.chat
                system = None if is_raw else system
            elif column := chat_column(row):
                own, images = chat_in(row, column)
                if images and not self._step.keys.kind.writes_text:
                    raise RowError("image", "`task: embed` takes no images")
                if len(own) > 1 and not self._step.keys.is_a_chat:
                    raise RowError("bad messages", "`raw` and `task: embed` take one text")
            else:
                prompt = OWN_PROMPT
            if own and own[0]["role"] == "system":
                system = None

        marks = self._marks_rows or is_raw
        parts: list[_Part] = []
        for role, template in ((self._first_role, system), ("user", prompt)):
            if template and marks:
                content, marked = template.render_marked(row, answers)
                stretches = [(start, end, True) for start, end in marked]
                parts.append(_Part({"role": role, "content": content}, stretches))
            elif template:
                parts.append(_Part({"role": role, "content": template.render(row, answers)}, []))
        # A row's own system message is an instruction, and those are never cut.
        parts += (_Part(m, [(0, len(m["content"]), m["role"] != "system")]) for m in own)
        if after:
            last = max((n for n, p in enumerate(parts) if p.message["role"] == "user"), default=-1)
            parts[last] = parts[last].followed_by(after)
        parts = self._with_opening(parts, is_raw)

        if images:  # the row's own messages are the last, but its system message stays the first
            added, has_system = len(parts) - len(own), own[0]["role"] == "system"
            images = tuple(
                image
                if has_system and image.place.message == 0
                else image._replace(place=Place(image.place.message + added, image.place.offset))
                for image in images
            )
        messages = [part.message for part in parts]
        if not marks:
            return messages, None, images
        spans = tuple(Span(n, *stretch) for n, p in enumerate(parts) for stretch in p.stretches)
        return messages, spans, images

    def _with_opening(self, parts: list[_Part], is_raw: bool) -> list[_Part]:
        """With a Modelfile's system text, the definitions, and all example turns."""
        if not (self._default_system or self._definitions or self._turns):
            return parts
        if is_raw and (self._definitions or self._step.examples):
            raise RowError("bad messages", "examples and definitions need a chat, not a completion")
        if is_raw:
            return parts
        system = parts[0] if parts[0].message["role"] == "system" else None
        others = parts[1:] if system else parts
        if not system and self._default_system:
            system = _Part({"role": "system", "content": self._default_system}, [])
        if self._definitions:
            system = self._with_definitions(system)
        return [*([system] if system else []), *self._turns, *others]

    def _with_definitions(self, system: _Part | None) -> _Part:
        if not system:
            return _Part({"role": "system", "content": ""}, []).followed_by(self._definitions)
        template = self._step.system
        if self._step.prompt and template and not template.is_constant:
            return system.led_by(f"{self._definitions}\n\n")  # so that all rows share them
        return system.followed_by(f"\n\n{self._definitions}")
