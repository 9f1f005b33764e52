"""Hold our reading of thoughts against llama.cpp's parsers, for every chat template that it ships.

    python benchmarks/templates.py [PART_OF_A_NAME]

A tiny model is made to write a reply in each known form under each template, once in llama-server
and once in our engine. Wherever the server finds the thoughts and the answer, we must find them
too, in free text and under `choices`. The exit code is 1 if we do not.
"""

import json
import re
import sys
import tempfile
import time
import urllib.request
from contextlib import closing
from pathlib import Path

from contenders import free_port, serving
from llama_source import llama_server

from batchllm.models.upstream.source import llama_source

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from in_process import TODAY, dictated
from tiny_models import CONTROL, MARKERS, random_model

from batchllm.engine.llama import library
from batchllm.engine.llama.chat_template import ChatTemplate
from batchllm.engine.llama.model import Model
from batchllm.engine.replies.format import Phase
from batchllm.errors import ModelError
from batchllm.job.grammars import constraint_from
from batchllm.records import Settings

THOUGHTS, ANSWER = "Let me see.", "Paris"
QUESTION = [{"role": "user", "content": "go"}]
CHOICES = constraint_from("choices", ["Rome", ANSWER])
SPECIAL = re.compile(r"<\|[\w-]+\|?>|<[\w-]+\|>|\[/?THINK\]|</?\w+[:|]think\w*>")
ANALYSIS = f"<|channel|>analysis<|message|>{THOUGHTS}<|end|><|start|>assistant"
# Forms that no template shows, and that the parsers allow for.
VARIANTS = [
    f"{ANALYSIS}<|channel|>final <|constrain|>json<|message|>{ANSWER}",
    f"{ANALYSIS}<|channel|>commentary<|message|>{ANSWER}<|end|>",
    f"\n<think>{THOUGHTS}</think>\n{ANSWER}",
    f"<think>{THOUGHTS}</think><response>{ANSWER}</response>",
]


def ask(port: int, path: str, body: dict | None = None) -> dict:
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def parsed_by_the_server(model: Path, replies: list[str], switch: dict) -> list[str]:
    """The replies in which it finds just the thoughts and the answer."""
    port, understood = free_port(), []
    command = [llama_server(), "-m", model, "--host", "127.0.0.1", "--port", str(port), "-t", "1"]
    with serving([*command, "-np", "1", "-c", "16384"]) as server:
        while server.poll() is None:
            try:
                ask(port, "/health")
                break
            except OSError:
                time.sleep(0.02)
        for reply in replies:
            tokens = ask(port, "/tokenize", {"content": reply})["tokens"]
            grammar = "root ::= " + " ".join(f"<[{token}]>" for token in tokens)
            body = {"messages": QUESTION, "grammar": grammar, "chat_template_kwargs": switch}
            try:
                message = ask(port, "/v1/chat/completions", body)["choices"][0]["message"]
            except OSError:  # the parser refuses this form
                continue
            found = [(message.get(key) or "").strip() for key in ("reasoning_content", "content")]
            understood += [reply] * (found == [THOUGHTS, ANSWER])
    return understood


def own_reply(template: ChatTemplate) -> str | None:
    form, phase = template.format, template.render(QUESTION)[1]
    opening = form.opening if phase is Phase.START else ""
    is_shown = form.closing and form.expected
    return f"{opening}{THOUGHTS}{form.closing}{ANSWER}{form.ending}" if is_shown else None


def we_understand(model: Model, reply: str, is_the_usual_form: bool) -> bool:
    """Under `choices`, we write the usual markers ourselves."""
    constraints = (None, CHOICES) if is_the_usual_form else (None,)
    answers = [dictated(model, Settings(thinking=True, constraint=c), reply) for c in constraints]
    return all((answer.reasoning, answer.output) == (THOUGHTS, ANSWER) for answer in answers)


def main(folder: Path, part: str) -> int:
    library.start()
    paths, templates = {}, {}
    for file in sorted((llama_source() / "models/templates").glob("*.jinja")):
        source = file.read_text()
        special = sorted(set(SPECIAL.findall(source)) - {*CONTROL, *MARKERS})
        special += sorted({"<|return|>", "<|call|>"} - {*special}) if "<|end|>" in special else []
        if "[SYSTEM_PROMPT]" in source and "[ARGS]" in source:  # Mistral's later vocabularies
            special = sorted({*special, "[THINK]", "[/THINK]"})
        if "<|channel|>" in special:
            special = sorted({*special, "<|constrain|>"})
        path = folder / f"{file.stem}.gguf"
        paths[file.stem] = random_model(path, context=16384, template=source, added=special)
        with closing(Model(str(path))) as model:
            try:
                templates[file.stem] = ChatTemplate(model, Settings(thinking=True), TODAY)
            except ModelError as error:
                templates[file.stem] = str(error).partition(".gguf ")[2][:110]
    usable = {name: each for name, each in templates.items() if not isinstance(each, str)}
    replies = sorted({*filter(None, map(own_reply, usable.values())), *VARIANTS})

    wrong = 0
    for name, template in templates.items():
        if part not in name:
            continue
        if isinstance(template, str):
            print(f"{name:50} refused: {template}")
            continue
        theirs, own = (
            parsed_by_the_server(paths[name], replies, template.arguments),
            own_reply(template),
        )
        with closing(Model(str(paths[name]))) as model:
            missed = [
                r
                for r in dict.fromkeys([*theirs, own])
                if r and not we_understand(model, r, r == own)
            ]
        if missed:
            verdict = f"WRONG on {missed}"
        elif own:
            verdict = "the same" if theirs else "only we separate its thoughts"
        else:
            verdict = "the same" if theirs else "no thoughts"
        print(f"{name:50} {verdict}", flush=True)
        wrong += bool(missed)
    return wrong


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(bool(main(Path(scratch), "".join(sys.argv[1:]))))
