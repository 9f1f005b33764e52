"""A row's messages, from the job's templates, the row's own and a Modelfile's."""

import re
from typing import NamedTuple

from batchllm.errors import RowError
from batchllm.job.messages import Chat, InlineImage, Message, chat_column, read_chat
from batchllm.job.tasks import Task
from batchllm.job.templates import Template
from batchllm.records import Modelfile, Place, Row, Settings, Span

_OWN_PROMPT = Template("{{ prompt }}")
# Only the worker knows the vocabulary. Where this matches, it is told which text is the row's.
_MAY_BE_A_CONTROL_TOKEN = re.compile(r"<[^\s<>]+>|\[[^\s\[\]]+\]|[\[\]]\S*~\S*[\[\]]")


class Asked(NamedTuple):
    """What one of an OpenAI line's answers is to."""

    chat: Chat
    settings: Settings


class MessageMaker:
    def __init__(self, task: Task) -> None:
        self._task, self._step = task, task.step
        self._modelfile = task.modelfile if isinstance(task.modelfile, Modelfile) else None
        templates = [template for template in (task.step.system, task.step.prompt) if template]
        instructions = [
            text for template in templates for text in (*template.literals, *template.constants)
        ]
        instructions += [self._modelfile.system] if self._modelfile else []
        has_markers = any(map(_MAY_BE_A_CONTROL_TOKEN.search, instructions))
        self._marks_rows = task.settings.raw or task.settings.truncate or has_markers

    def messages(
        self, row: Row, answers: Row, asked: Asked | None
    ) -> tuple[list[Message], tuple[Span, ...] | None, tuple[InlineImage, ...]]:
        system, prompt = self._step.system, self._step.prompt
        own: list[Message] = []
        images: tuple[InlineImage, ...] = ()
        is_raw = (asked.settings if asked else self._task.settings).raw
        if not prompt:
            if asked:
                own, images = asked.chat
                system = None if is_raw else system
            elif column := chat_column(row):
                own, images = read_chat(row[column], column)
                if images and not self._step.keys.kind.writes_text:
                    raise RowError("image", "`task: embed` takes no images")
                if len(own) > 1 and not self._step.keys.is_a_chat:
                    raise RowError("bad messages", "`raw` and `task: embed` take one text")
            else:
                prompt = _OWN_PROMPT
            if own and own[0]["role"] == "system":
                system = None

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
        if images:  # the row's own messages are the last
            added = len(messages) - len(own)
            images = tuple(
                image._replace(place=Place(image.place.message + added, image.place.offset))
                for image in images
            )
        if not marks:
            return messages, None, images
        spans = tuple(
            # A row's own system message is an instruction, and those are never cut.
            Span(index, start, end, not (own and message in own and message["role"] == "system"))
            for index, (message, marked) in enumerate(parts)
            for start, end in marked
        )
        return messages, spans, images
