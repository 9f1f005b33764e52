import json
import re

import pytest
from in_process import TODAY, answer_all, dictated, engine_for
from tiny_models import CHAT_TEMPLATE, random_model, scripted_model

from batchllm.engine.llama.chat_template import ChatTemplate
from batchllm.engine.llama.model import Model
from batchllm.errors import ModelError
from batchllm.job.grammars import constraint_from
from batchllm.records import Settings

SWITCHED = CHAT_TEMPLATE + (
    "{% if enable_thinking is false %}<think></think>\t{% elif opened %}<think>{% endif %}"
)
LABELS, DIGITS = constraint_from("choices", ["no", "ok"]), constraint_from("regex", "[0-9]{2}!")
QUESTION = [{"role": "user", "content": "go"}]


def family(opening, closing, ending="", direct="", prompt=""):
    """A template that writes an earlier turn's thoughts with these markers."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.reasoning_content %}"
        f"{{{{ {opening!r} ~ m.reasoning_content ~ {closing!r} }}}}"
        f"{{% elif m.role == 'assistant' %}}{{{{ {direct!r} }}}}{{% endif %}}{{{{ m.content }}}}"
        f"{{% if m.role == 'assistant' %}}{ending}{{% endif %}}<|im_end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant:{prompt}{{% endif %}}"
    )


def mentioning(sign):
    return CHAT_TEMPLATE + "{# " + sign + " #}"


ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
HARMONY = family(ANALYSIS, NEXT + FINAL, direct=FINAL)
MARKERS = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|return|>"]
MARKERS += ["<|call|>", "<|A|>", "<|B|>", "<|C|>", "<|D|>", "<|channel>", "<channel|>"]
# A template, and a reply whose thoughts are "hm" and whose answer is "ok".
REPLIES = [
    (family("<mm:think>", "</mm:think>"), "<mm:think>hm</mm:think>ok"),
    (family("\n<think>", "</think>\n"), "\n<think>hm</think>\nok"),
    (family("<think>\n", "\n</think>\n\n"), "\n<think>\nhm\n</think>\n\nok"),
    (family("<|A|>", "<|B|><|C|>", "<|D|>", prompt="<|A|>"), "hm<|B|><|C|>ok<|D|>junk"),
    (family("<|A|>x", "<|B|>x<|A|>y<|C|>", "<|B|>y"), "<|A|>xhm<|B|>x<|A|>y<|C|>ok<|B|>y"),
    (family("x<|C|>", "<|B|>x<|C|>y<|C|>"), "x<|C|>hm<|B|>x<|C|>y<|C|>ok"),
    (HARMONY, f"{ANALYSIS}hm{NEXT}{FINAL}ok"),
    (HARMONY, f"{ANALYSIS}hm{NEXT}{FINAL}ok<|end|>junk"),
    (mentioning(ANALYSIS), f"{ANALYSIS}hm{NEXT}{FINAL}ok"),
    (mentioning("<channel|>"), "<|channel>thought\nhm<channel|>ok"),
    (mentioning("[/THINK] [THINK]"), "[THINK]hm[/THINK]ok"),
    (mentioning("<thought></thought>"), "<thought>\nhm\n</thought>\n\nok"),
    (mentioning("[BEGIN FINAL RESPONSE]"), "hm\n[BEGIN FINAL RESPONSE]\nok\n[END FINAL RESPONSE]"),
    (mentioning("<response></response>"), "<think>hm</think><response>ok</response>"),
]


@pytest.fixture(scope="module", params=["control", "added"])
def marked(tmp_path_factory, request):
    path = tmp_path_factory.mktemp("marked") / "m.gguf"
    return Model(str(random_model(path, **{request.param: MARKERS})))


@pytest.mark.parametrize(("template", "reply"), REPLIES)
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"stop": ("\n\n",)},
        {"constraint": LABELS},
        {"constraint": constraint_from("regex", "..")},
    ],
)
def test_thoughts_and_answer_are_told_apart_in_every_family(marked, template, reply, keys):
    answer = dictated(marked, Settings(chat_template=template, **keys), reply)
    assert (answer.reasoning, answer.output, answer.finish_reason) == ("hm", "ok", "stop")
    assert answer.confidence is None or answer.confidence > 0.99


@pytest.mark.parametrize(
    ("reply", "reasoning"),
    [
        (f"{FINAL}ok", None),
        (f"{ANALYSIS}hm{NEXT}<|channel|>final <|constrain|>json<|message|>ok", "hm"),
        (f"{ANALYSIS}hm{NEXT}<|channel|>commentary<|message|>ok", "hm"),
        (f"{ANALYSIS}hm{NEXT}<|channel|>commentary<|message|>ok<|end|>", "hm"),
        (f"<|channel|>commentary<|message|>so{NEXT}{FINAL}ok", "so"),
        (f"<|channel|>commentary{ANALYSIS}hm{NEXT}{ANALYSIS}so{NEXT}{FINAL}ok", "hm\n\nso"),
        (f"<|channel|> analysis<|message|> hm{NEXT}<|channel|> final<|message|> ok", "hm"),
    ],
)
def test_gpt_oss_headers_never_reach_the_answer(marked, reply, reasoning):
    answer = dictated(marked, Settings(chat_template=HARMONY), reply)
    assert (answer.reasoning, answer.output) == (reasoning, "ok")


@pytest.mark.parametrize("reply", ["<b>ok", "</mm:think><b>ok", "\n<b>ok"])
@pytest.mark.parametrize("constraint", [None, constraint_from("regex", "<b>..")])
def test_a_model_may_answer_without_thinking(marked, reply, constraint):
    settings = Settings(chat_template=REPLIES[0][0], constraint=constraint)
    answer = dictated(marked, settings, reply)
    assert (answer.reasoning, answer.output) == (None, "<b>ok")


@pytest.mark.parametrize("gap", ["", " ", "\n", "\n\n"])
def test_a_label_is_read_after_the_gap_that_the_model_writes(marked, gap):
    settings = Settings(chat_template=mentioning("</think>"), constraint=LABELS)
    answer = dictated(marked, settings, f"<think>hm</think>{gap}ok")
    assert answer.output == "ok" and answer.confidence > 0.99


def test_an_indent_is_part_of_the_answer(marked):
    settings = Settings(chat_template=CHAT_TEMPLATE + "<think></think>")
    assert dictated(marked, settings, "\n\n    return 1\n    x").output == "    return 1\n    x"


def test_thoughts_that_go_on_after_they_were_closed_are_no_answer(marked):
    settings = Settings(chat_template=CHAT_TEMPLATE + "<think></think>")
    answer = dictated(marked, settings, "hm</think>\n\nok")
    assert (answer.reasoning, answer.output) == ("hm", "ok")


def test_a_model_that_has_thought_cannot_end_without_an_answer(marked):
    answer = dictated(
        marked, Settings(chat_template=CHAT_TEMPLATE + "<think>", max_tokens=40), "hm"
    )
    assert answer.reasoning == "hm" and answer.output


def test_with_thinking_off_a_blank_line_does_not_stop_the_answer(marked):
    template = CHAT_TEMPLATE + "<think></think>"
    answer = dictated(marked, Settings(chat_template=template, stop=("\n",)), "\n\nok\nmore")
    assert (answer.reasoning, answer.output) == (None, "ok")


@pytest.fixture
def thinker(tmp_path):
    thoughts = [b"\n", b"<think>", b"h", b"m", b"</think>", b" ", b"o", b"k"]
    return scripted_model(tmp_path / "m.gguf", thoughts, [b"\t", b"o"], template=SWITCHED)


def ask(path, **keys):
    return answer_all(engine_for(path, Settings(**keys)), ["go"])[0]


@pytest.mark.parametrize(
    ("arguments", "reasoning"),
    [({}, "hm"), ({"opened": True}, "hm"), ({"enable_thinking": False}, None)],
)
def test_thoughts_go_to_reasoning_and_constraints_apply_after_them(thinker, arguments, reasoning):
    keys = {"template_args": json.dumps(arguments)}
    free = ask(thinker, stop=("m", " "), **keys)
    assert (free.reasoning, free.output, free.cause) == (reasoning, "ok", None)
    forced = ask(thinker, constraint=DIGITS, **keys)
    assert forced.reasoning == reasoning and re.fullmatch(r"\d\d!", forced.output)
    scored = ask(thinker, constraint=LABELS, scores=True, **keys)
    assert (scored.reasoning, scored.output) == (reasoning, "ok")


@pytest.fixture
def brooder(tmp_path):
    """It never stops thinking by itself."""
    scripts = [b"\n", b"<think>", b"h", b"m", b"h"], [b"</think>", b" ", b"o", b"k"], [b"\t", b"o"]
    return scripted_model(tmp_path / "m.gguf", *scripts, template=SWITCHED)


@pytest.mark.parametrize("max_tokens", [6, 40, 200, 5000])
@pytest.mark.parametrize("constraint", [None, LABELS, constraint_from("regex", "[a-z]{2}")])
def test_thoughts_are_closed_in_time_for_the_answer(brooder, max_tokens, constraint):
    answer = ask(brooder, max_tokens=max_tokens, constraint=constraint)
    assert (answer.output, answer.cause, answer.error) == ("ok", "thinking limit", None)
    assert min(max_tokens, 490) // 5 <= len(answer.reasoning) < answer.output_tokens <= max_tokens


@pytest.mark.parametrize("opened", ["{}", '{"opened": true}'])
def test_a_label_needs_no_room_for_thoughts(brooder, opened):
    assert ask(brooder, max_tokens=1, constraint=LABELS, template_args=opened).output == "ok"


def test_a_model_that_ends_inside_its_thoughts_is_made_to_answer(tmp_path):
    scripts = [b"\n", b"<think>", b"h"], [b"\t", b"o", b"k"]
    answer = ask(scripted_model(tmp_path / "m.gguf", *scripts, template=SWITCHED))
    assert (answer.reasoning, answer.output, answer.cause) == ("h", "ok", None)


@pytest.mark.parametrize("template", [SWITCHED, mentioning("</think>"), CHAT_TEMPLATE + "<think>"])
@pytest.mark.parametrize("constraint", [None, LABELS])
def test_thinking_is_switched_off_even_where_the_template_has_no_switch(
    brooder, template, constraint
):
    answer = ask(brooder, thinking=False, chat_template=template, constraint=constraint)
    assert (answer.reasoning, answer.output, answer.cause) == (None, "ok", None)


@pytest.mark.parametrize(
    "is_off",
    [
        "enable_thinking is false",
        "not thinking",
        "reasoning is false",
        "disable_reasoning",
        "thinking_mode == 'disabled'",
        "thinking_budget == 0",
        "reasoning_effort | default('no_think') == 'no_think'",
        "reasoning_effort == 'low'",
    ],
)
def test_one_key_sets_each_familys_switch(marked, is_off):
    template = f"{{% if {is_off} %}}OFF{{% endif %}}" + mentioning("</think>")
    for thinking in (False, True):
        settings = Settings(chat_template=template, thinking=thinking)
        text, _ = ChatTemplate(marked, settings, TODAY).render(QUESTION)
        assert text.startswith("OFF") != thinking


def test_thoughts_that_cannot_be_told_from_the_answer_are_refused(marked):
    switched = "{% if enable_thinking is not false %}Ponder first.{% endif %}" + CHAT_TEMPLATE
    with pytest.raises(ModelError, match="`thinking: false`"):
        ChatTemplate(marked, Settings(chat_template=switched), TODAY)
    assert dictated(marked, Settings(chat_template=switched, thinking=False), "ok").output == "ok"
    with pytest.raises(ModelError, match=r"`chat_template`.*`raw: true`"):
        ChatTemplate(marked, Settings(chat_template=CHAT_TEMPLATE + "<|begin_thought|>"), TODAY)


def test_a_budget_is_marked_counted_and_announced(project, brooder):
    project.set(models=brooder, max_tokens=40, thinking=5).write([{"prompt": "go"}])
    for command in ("plan", "try"):
        assert "thinks before it answers, for up to 5 tokens" in project.cli(command).stdout
    counted = "1 row with the thoughts closed early"
    assert counted in project.cli().stderr and counted in project.cli("status").stdout
    (row,) = project.rows()
    assert (row["reasoning"], row["output"], row["reasoning_cut"]) == ("hmhm", "ok", True)
    assert project.set(max_tokens=50).run().rows == 0
    # Without a budget, `max_tokens` decides where they are closed.
    assert project.set(thinking=None).run().reasoning_cut == 1
    assert project.set(max_tokens=60).run().reasoning_cut == 1
    assert "think" not in project.set(thinking=False).cli("plan").stdout.partition("gguf")[2]
    assert "Raise `max_tokens`" in project.set(thinking=60).cli(code=2).stderr


def test_a_step_overrides_its_model_and_that_the_job(project, thinker):
    steps = [{"name": "a", "prompt": "x"}, {"name": "b", "prompt": "y", "thinking": "off"}]
    project.set(models={"source": thinker, "thinking": True}, thinking=False, steps=steps)
    (row,) = project.set(max_tokens=40).write([{"id": 1}]).run() and project.rows()
    assert (row["a_reasoning"], row["a"], row["b"]) == ("hm", "ok", "ok")
    assert "b_reasoning" not in row
