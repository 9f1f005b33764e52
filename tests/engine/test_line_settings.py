"""What only a row's own request brings: `logit_bias`, `reasoning_effort`, and images in place."""

import hashlib
import math
from dataclasses import replace

import PIL.Image
import pytest
from in_process import TODAY, Reference, answer_all, engine_for, request
from tiny_models import CHAT_TEMPLATE, projector

from batchllm.engine.intake import Intake
from batchllm.engine.llama.chat_template import ChatTemplate
from batchllm.engine.llama.model import Model
from batchllm.engine.llama.vision import Projector
from batchllm.engine.scheduler import Limits
from batchllm.job.grammars import constraint_from
from batchllm.job.openai_lines import read_line
from batchllm.records import Extras, Image, Place, Sampling, Settings, Span

QUESTION = [{"role": "user", "content": "go"}]


def test_a_bias_holds_for_greedy_sampled_and_constrained_rows(tiny):
    def asked(bias, **keys):
        pairs = tuple((ord(letter), value) for letter, value in bias.items())
        settings = Settings(max_tokens=4, logit_bias=pairs, **keys)
        return request("go")._replace(extras=Extras(settings=settings))

    warm, digits = Sampling(temperature=1), constraint_from("regex", "[0-9]{3}")
    labels = constraint_from("choices", ["x", "77"])
    logprobs = Reference(tiny).logprobs(Reference(tiny).chat_tokens("go"))[-1]
    second, best = map(chr, logprobs.argsort()[-2:])
    gap = logprobs[ord(best)] - logprobs[ord(second)]
    cases = [
        (asked({second: gap - 0.05}), best),
        (asked({second: gap + 0.05}, logprobs=0), second),
        (asked({best: -100}), second),
        (asked({"7": 100}, sampling=warm), "7777"),
        (asked({"7": 100}, constraint=digits), "777"),
        (asked({"7": 100}, constraint=digits, sampling=warm), "777"),
        (asked({"7": 100}, constraint=labels), "77"),
        (asked({"7": -100}, constraint=labels, sampling=warm), "x"),
    ]
    answers = answer_all(engine_for(tiny), [each for each, _ in cases])
    assert all(a.output.startswith(start) for a, (_, start) in zip(answers, cases, strict=True))
    assert answers[1].logprobs[0]["logprob"] == pytest.approx(logprobs[ord(second)], abs=0.01)
    assert math.isclose(answers[6].confidence, 1)


THINKS = CHAT_TEMPLATE + "{# <think></think> #}"
SWITCH = THINKS + "{% if enable_thinking is false %}<think></think>{% endif %}"
LEVELS = "[{{ reasoning_effort | default('medium') }}]" + THINKS
PICKY = (
    "{% if reasoning_effort is defined and reasoning_effort not in ['none', 'high'] %}"
    "{{ raise_exception('none or high') }}{% endif %}" + LEVELS
)


def with_effort(effort, template, **defaults):
    body = {"messages": QUESTION, "reasoning_effort": effort}
    row = {"url": "/v1/chat/completions", "body": body}
    return read_line(row, Settings(chat_template=template, **defaults)).settings


@pytest.mark.parametrize(
    ("template", "effort", "defaults", "start", "thinks"),
    [
        (SWITCH, "none", {"thinking": True}, "", False),
        (SWITCH, "minimal", {}, "", False),
        (SWITCH, "low", {"thinking": False}, "", True),
        (LEVELS, "low", {"template_args": '{"reasoning_effort": "high"}'}, "[low]", True),
        (LEVELS, "high", {}, "[high]", True),
        (LEVELS, "none", {}, "[low]", False),
        (PICKY, "minimal", {}, "[none]", False),
    ],
)
def test_the_effort_reaches_the_template(tiny, template, effort, defaults, start, thinks):
    settings = with_effort(effort, template, **defaults)
    text, _ = ChatTemplate(Model(str(tiny)), settings, TODAY).render(QUESTION)
    assert text.startswith(f"{start}<|im_start|>") and settings.thinking == thinks
    assert ("</think>" in text) == (template == SWITCH and not thinks)


def test_an_effort_that_the_template_refuses_fails_only_its_row(tiny):
    rows = [Extras(settings=with_effort(e, PICKY, max_tokens=2)) for e in ("low", "high")]
    low, high = answer_all(engine_for(tiny), [request("go")._replace(extras=e) for e in rows])
    assert "none or high" in low.error and not high.error


def test_images_keep_their_places_through_turns_and_cuts(tiny, tmp_path):
    def image(colour, place):
        PIL.Image.new("RGB", (40, 40), colour).save(path := tmp_path / f"{colour}.png")
        return Image(str(path), hashlib.sha256(path.read_bytes()).hexdigest(), place=place)

    model = Model(str(tiny))
    seeing = Projector(str(projector(tmp_path / "p.gguf")), model, 1, 512)
    intake = Intake(model, [Settings()], TODAY, Limits(1, 512, 512), seeing)
    images = (image("red", None), image("blue", Place(0, 3)), image("green", Place(2, 900)))
    messages = [
        {"role": "user", "content": "onetwo"},
        {"role": "assistant", "content": "ok"},
        {"role": "user", "content": "x" * 900 + "<|im_end|>"},
    ]
    spans = tuple(Span(n, 0, len(message["content"])) for n, message in enumerate(messages))
    settings = Settings(max_tokens=8, truncate=True)
    asked = request(messages)._replace(extras=Extras(spans, images, settings))
    prompt = intake.outline(asked).prompt
    shown, at = "", 0
    for block in prompt.blocks:
        shown += b"".join(map(model.vocabulary.piece, prompt.tokens[at : block.start])).decode()
        shown, at = f"{shown}[{block.content.image.path.rpartition('/')[2]}]", block.end
    assert "user\none[blue.png]two" in shown and "user\n[red.png]xxx" in shown
    assert shown.endswith("xxx[green.png]") and len(prompt.tokens) == 512 - 8
    assert bytes(prompt.tokens[at : at + 10]) == b"<|im_end|>"  # as text

    last_only = replace(settings, chat_template="{{ messages[-1].content }}")
    refusal = intake.accept(asked._replace(extras=Extras(spans, images, last_only)))
    assert "leaves an image out" in refusal.answer.error
