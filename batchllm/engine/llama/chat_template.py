"""Messages to prompt text, through a model's Jinja template in a sandbox."""

import json
from datetime import datetime
from typing import Any, NoReturn

from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from batchllm.engine.llama.model import Model
from batchllm.engine.replies.format import Phase
from batchllm.engine.replies.learning import (
    ANSWER,
    THOUGHTS,
    Renderings,
    hints_at_thoughts,
    learn_format,
)
from batchllm.engine.replies.switches import Arguments, Switch, find_switch
from batchllm.errors import ModelError, RowError
from batchllm.records import Settings

Message = dict[str, Any]
_FIX = (
    "Give the model a `chat_template`, or set `raw: true` to send the prompt as it is "
    "(as base models need)."
)
_QUESTION = {"role": "user", "content": "user-text"}
_CUT_HERE = "\ud802"  # a lone surrogate, which no valid text holds


class ChatTemplate:
    def __init__(self, model: Model, settings: Settings, today: datetime) -> None:
        source = settings.chat_template or model.chat_template
        if not source:
            raise ModelError(f"{model.path} has no chat template. {_FIX}")
        self.source = source
        self.arguments = json.loads(settings.template_args)
        self._skips_thoughts = settings.thinking is False
        self._wants_parts = False
        vocabulary = model.vocabulary
        try:
            self._formatter = Jinja2ChatFormatter(
                source, vocabulary.text(vocabulary.eos), vocabulary.text(vocabulary.bos)
            )
            # A changing date would change the prompt behind the back of the answer log.
            vars(self._formatter)["strftime_now"] = today.strftime
            self._wants_parts = not self._shows("user")
            if _QUESTION["content"] not in self._apply([_QUESTION]):
                raise ValueError("it leaves out the user's message")
        except Exception as error:
            raise ModelError(
                f"The chat template of {model.path} does not work: {error}. {_FIX}"
            ) from error
        self._takes_a_system = self._shows("system", "user")
        self._takes_two_systems = self._shows("system", "system", "user")
        self._takes_a_late_system = self._shows("system", "user", "assistant", "system", "user")

        switch = find_switch(source, lambda arguments: self._try([_QUESTION], **arguments))
        self.has_a_switch = bool(switch.off)
        if settings.thinking is False:
            self.arguments |= switch.off
        elif settings.thinking and (self._is_off(switch) or not switch.is_a_level):
            self.arguments |= switch.on
        if settings.reasoning_effort:
            self._set_effort(settings.reasoning_effort, switch)
        self.is_switched_off = self._is_off(switch)
        shown = self._renderings(switch)
        self.sample = self._try([_QUESTION]) + shown.turn
        self.format = learn_format(shown, source, vocabulary.special_tokens)
        thinks = not self.is_switched_off if self.has_a_switch else hints_at_thoughts(shown)
        if thinks and not (self.format.closing and self.format.expected):
            self._refuse(model.path)

    def _set_effort(self, effort: str, switch: Switch) -> None:
        if not switch.is_a_level:
            self.arguments["reasoning_effort"] = effort
        elif not self._skips_thoughts:  # or else it stays at the lowest level that the model knows
            self.arguments |= dict.fromkeys(switch.on, effort)
        if self._skips_thoughts and not self._try([_QUESTION]):  # it knows no such level
            self.arguments.pop("reasoning_effort", None)
        self._apply([_QUESTION])  # the row fails with the template's own words

    def _is_off(self, switch: Switch) -> bool:
        return bool(switch.off) and self._try([_QUESTION]) == self._try([_QUESTION], **switch.off)

    def _refuse(self, path: str) -> NoReturn:
        way_out = "Set `thinking: false`, or give" if self.has_a_switch else "Give"
        raise ModelError(
            f"{path} thinks before it answers, and its chat template does not show where the "
            f"thoughts end. {way_out} it a `chat_template` that writes a turn's "
            "`reasoning_content`. With `raw: true`, the thoughts stay in the answer."
        )

    def render(self, messages: list[Message]) -> tuple[str, Phase]:
        """The prompt, and where in its turn the model starts."""
        messages = self._with_systems_that_fit(messages)
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            return self._continued(messages[:-1], messages[-1])
        text = self._apply(messages)
        if self._skips_thoughts:  # not every template has a switch
            text += self.format.lead_to_answer(self.format.phase_after(text))
        return text, self.format.phase_after(text)

    def _continued(self, earlier: list[Message], last: Message) -> tuple[str, Phase]:
        form, begun = self.format, last["content"]
        opener = form.opening.strip()
        if opener and begun.lstrip().startswith(opener):  # the turn brings its own thoughts
            text = self._apply(earlier)
            if form.phase_after(text) is not Phase.START:
                text = text[: text.rfind(opener)] if opener in text[-300:] else text
            _, closer, answer = begun.partition(form.closer)
            phase = Phase.ANSWERING if answer.strip() else Phase.GAP
            return text + begun, phase if closer else Phase.THINKING
        if not begun and last.keys() - {"role", "content", "name"}:
            raise RowError(
                "bad messages", "the last turn is the assistant's, and has no text to go on"
            )
        if not begun:
            return self.render(earlier)
        whole = self._try([*earlier, {**last, "content": _CUT_HERE}], prompting=False)
        text = whole.partition(_CUT_HERE)[0] if _CUT_HERE in whole else self._apply(earlier)
        return text + form.lead_to_answer(form.phase_after(text)) + begun, Phase.ANSWERING

    def _with_systems_that_fit(self, messages: list[Message]) -> list[Message]:
        """Templates refuse or drop a system message that they have no place for."""
        systems = [message for message in messages if message["role"] == "system"]
        others = [message for message in messages if message["role"] != "system"]
        is_late = messages[: len(systems)] != systems
        has_two = len(messages) > 1 and messages[0]["role"] == messages[1]["role"] == "system"
        if not systems or not others:
            return messages
        text = "\n\n".join(message["content"] for message in systems)
        if not self._takes_a_system:
            return [{**others[0], "content": f"{text}\n\n{others[0]['content']}"}, *others[1:]]
        if (is_late and not self._takes_a_late_system) or (has_two and not self._takes_two_systems):
            return [{**systems[0], "content": text}, *others]
        return messages

    def _apply(self, messages: list[Message], prompting: bool = True, **arguments: Any) -> str:
        if self._wants_parts:
            messages = [
                {**message, "content": [{"type": "text", "text": message["content"]}]}
                for message in messages
            ]
        self._formatter.add_generation_prompt = prompting
        try:
            values = {**self.arguments, **arguments, "messages": messages}
            return str(self._formatter(**values).prompt)
        except Exception as error:
            raise RowError("chat template", f"the chat template failed: {error}") from error

    def _try(self, messages: list[Message], prompting: bool = True, **arguments: Any) -> str:
        try:
            return self._apply(messages, prompting, **arguments)
        except RowError:
            return ""

    def _shows(self, *roles: str) -> bool:
        messages = [{"role": role, "content": f"{role}-{n}-text"} for n, role in enumerate(roles)]
        text = self._try(messages)
        return all(message["content"] in text for message in messages)

    def _renderings(self, switch: Switch) -> Renderings:
        on, off = switch

        def after_the_question(arguments: Arguments, *turn: Message) -> str:
            text = self._try([_QUESTION, *turn], not turn, **arguments)
            return text.rpartition(_QUESTION["content"])[2]

        plain = {"role": "assistant", "content": ANSWER}
        thoughts = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHTS)
        return Renderings(
            prompt=after_the_question({}),
            prompt_on=after_the_question(on),
            prompt_off=after_the_question(off),
            turn=after_the_question(on, plain | thoughts),
            plain_turn=after_the_question(on, plain),
            plain_turn_off=after_the_question(off, plain),
        )
