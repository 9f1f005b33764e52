"""OpenAI batch files and ShareGPT data sets, as people publish them."""

import base64
import io
import json
import socket

import gguf
import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
from in_process import TODAY
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from tiny_models import projector, random_model

import batchllm
from batchllm.job.loading import load_job
from batchllm.output.openai_response import response_body
from batchllm.pipeline import key_filter
from batchllm.pipeline.prefixes import Prefixes, PrefixHasher
from batchllm.pipeline.rendering import Renderer
from batchllm.records import RowBatch
from batchllm.runner.exporting import export_results

HELLO = [{"role": "user", "content": "hello"}]
TYPES = {
    "chat.completion": ChatCompletion,
    "text_completion": Completion,
    "list": CreateEmbeddingResponse,
    "response": Response,
}


def line(name, url="chat/completions", **body):
    return {"custom_id": name, "method": "POST", "url": f"/v1/{url}", "body": body}


def exported(project):
    """By `custom_id`: the body in the `openai` package's type, or else the error's message."""
    path = project.folder / "out.jsonl"
    export_results(load_job(project.job), path, "openai", False, None, False)
    found = {}
    for each in map(json.loads, path.read_text().splitlines()):
        assert each["custom_id"] not in found
        if each["error"]:
            found[each["custom_id"]] = each["error"]["message"]
        else:
            body = each["response"]["body"]
            found[each["custom_id"]] = TYPES[body["object"]].model_validate(body, strict=True)
    return found


def texts(completion):
    assert [choice.index for choice in completion.choices] == list(range(len(completion.choices)))
    return [c.message.content if hasattr(c, "message") else c.text for c in completion.choices]


def test_choices_prompts_and_responses_in_one_file(project):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    turns = [*HELLO, {"role": "assistant", "content": "hi"}, {"role": "user", "content": "more"}]
    said = [{"type": "output_text", "text": "hi", "annotations": []}]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "hello"}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "message", "id": "m", "status": "completed", "role": "assistant", "content": said},
        {"role": "user", "content": "more"},
    ]
    as_json = {"format": {"type": "json_schema", "name": "n", "strict": True, "schema": schema}}
    wrong = {
        "`n`": line("", messages=HELLO, n=0),
        "token ids": line("", "completions", prompt=[1, 2]),
        "item 1: ": line("", "completions", prompt=["a", "long" * 200]),
        "item 1 of `prompt`": line("", "completions", prompt=["a", " "]),
        "from -100": line("", messages=HELLO, logit_bias={"a": 1}),
        "token 50256": line("", messages=HELLO, logit_bias={"50256": -100}),
        "effort must": line("", messages=HELLO, reasoning_effort="lots"),
        "`previous_response_id`": line("", "responses", input="a", previous_response_id="r"),
        "item 1 of `input`": line("", "responses", input=[{"type": "item_reference", "id": "m"}]),
    }
    rows = [
        line("one", messages=HELLO),
        line("greedy", messages=HELLO, n=2),
        line("sampled", messages=HELLO, n=4, temperature=5),
        line("second", "completions", prompt="two"),
        line("prompts", "completions", prompt=["first", "two"], n=2),
        line("chat", messages=[{"role": "system", "content": "Be brief."}, *turns]),
        line("items", "responses", input=items, instructions="Be brief.", reasoning={}),
        line("text", "responses", input="hello", max_output_tokens=3, top_logprobs=2),
        line("json", "responses", input="hello", text=as_json, max_output_tokens=30),
        line("biased", messages=HELLO, logit_bias={str(ord("!")): 100}),
        *({**row, "custom_id": name} for name, row in wrong.items()),
    ]
    assert project.write(rows).run().failed == len(wrong)
    found = exported(project)
    assert list(found) == [row["custom_id"] for row in rows]
    assert all(name in found[name] for name in wrong)
    (one,) = texts(found["one"])
    assert texts(found["greedy"]) == [one, one] and len(set(texts(found["sampled"]))) == 4
    assert texts(found["prompts"])[2:] == texts(found["second"]) * 2 != texts(found["prompts"])[:2]
    assert texts(found["biased"]) == ["!!!!!!"]
    usage = found["sampled"].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (found["one"].usage.prompt_tokens, 24)
    assert found["prompts"].usage.prompt_tokens == len("first" + "two")

    assert [found["items"].output_text] == texts(found["chat"])
    assert found["items"].usage.input_tokens == found["chat"].usage.prompt_tokens
    text = found["text"]
    assert (text.output_text, text.incomplete_details.reason) == (one[:3], "max_output_tokens")
    assert bytes(b for t in text.output[0].content[0].logprobs for b in t.bytes).decode() == one[:3]
    assert found["json"].status == "completed" and "ok" in json.loads(found["json"].output_text)

    results = project.rows()
    assert [row["item_index"] for row in results[:8]] == [None, 0, 1, 0, 1, 2, 3, None]
    assert [row["output"] for row in results[3:7]] == texts(found["sampled"])
    assert [row["item"] for row in results[7:12]] == [None, "first", "first", "two", "two"]
    assert [row["body"] is None for row in results[:4]] == [False, False, True, False]
    assert project.run().rows == 0

    # Fewer choices are the first of those that it has, and an unfinished line is held back.
    project.write([line("sampled", messages=HELLO, temperature=5)]).run()
    assert project.column("output") == texts(found["sampled"])[:1]
    assert "item_index" not in project.table().column_names
    project.write([line("more", messages=HELLO, n=5, temperature=5), rows[0]])
    assert list(exported(project)) == ["one"]


def test_a_response_has_the_thoughts_and_its_tokens_bytes():
    pieces = [b"\xc3".decode(errors="backslashreplace"), b"\xa9!".decode(errors="backslashreplace")]
    row = {"model": "m", "output": "é!", "reasoning": "hm, hm", "finish_reason": "stop"}
    row |= {"prompt_tokens": 5, "cached_tokens": 0, "output_tokens": 8, "finished_at": TODAY}
    row["logprobs"] = [{"token": piece, "logprob": -1.0, "top": []} for piece in pieces]
    response = Response.model_validate(response_body(row, "1"), strict=True)
    thoughts, message = response.output
    assert (thoughts.content[0].text, response.output_text) == ("hm, hm", "é!")
    assert bytes(b for token in message.content[0].logprobs for b in token.bytes).decode() == "é!"


def test_several_texts_and_dimensions(project):
    project.set(
        models=random_model(project.folder / "e.gguf", pooling=gguf.PoolingType.MEAN), keep=[]
    )
    rows = [
        line("b", "embeddings", input="bb"),
        line("all", "embeddings", input=["a", "bb", "ccc"]),
        line("short", "embeddings", input=["a", "bb"], dimensions=8),
        line("wide", "embeddings", input="a", dimensions=65),
    ]
    project.write(rows).run()
    found = exported(project)
    whole, short = ([each.embedding for each in found[name].data] for name in ("all", "short"))
    assert [each.index for each in found["all"].data] == [0, 1, 2]
    assert whole[1] == found["b"].data[0].embedding != whole[0]
    cut = np.array(whole)[:2, :8]
    assert np.allclose(short, cut / np.linalg.norm(cut, axis=1, keepdims=True), atol=1e-3)
    assert found["all"].usage.prompt_tokens == 6 and "have 64" in found["wide"]
    assert [len(vector or []) for vector in project.column("embedding")] == [64] * 4 + [8, 8, 0]
    assert project.column("item") == [None] * 7  # `keep` leaves the texts out
    project.write(rows[2:3]).run()
    assert project.table()["embedding"].type == pa.list_(pa.float32(), 8)


def test_sharegpt_is_read_as_messages_are(project):
    names = {
        "system": ["system"],
        "user": ["human", "user"],
        "assistant": ["gpt", "chatgpt", "bing", "bard", "assistant", "function_call"],
        "tool": ["observation", "tool", "function-response"],
    }
    pairs = [(role, name) for role in names for name in names[role]] + [("user", "human")]
    turns = [{"from": name, "value": f"I am {name}", "weight": 0} for _, name in pairs]
    project.write([{"conversations": turns}, {"conversations": [{"from": "Bob", "value": "a"}]}])
    assert project.run().answered == 1
    output, error = project.column("output")[0], project.column("error")[1]
    assert "message 1 is from 'Bob'" in error

    messages = [{"role": role, "content": f"I am {name}"} for role, name in pairs]
    rows = [{"messages": messages}, {"conversations": json.dumps(messages)}, {"messages": turns}]
    rows += [{"system": turns[0]["value"], "conversations": turns[1:]}]
    assert project.write(rows).run().rows == 0  # they are the same request
    assert project.column("output") == [output] * 4

    # Shards go by how rows start.
    rows = [{"conversations": [{"from": "human", "value": text}]} for text in "abc"]
    PrefixHasher(project.folder, load_job(project.job)).add(RowBatch(rows))
    assert len(set(Prefixes([project.folder]).numbers([])[0])) == 3


def image_part(seed):
    noise = np.random.default_rng(seed).integers(256, size=(40, 40, 3), dtype=np.uint8)
    PIL.Image.fromarray(noise).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def asking(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return [{"role": "user", "content": content}]


def test_images_in_messages_need_a_projector_and_outlast_a_run(project, tiny, monkeypatch):
    monkeypatch.setattr(key_filter, "SMALL_PART_BYTES", 0)
    first, second = image_part(0), image_part(1)
    (project.folder / "a.png").write_bytes(base64.b64decode(first["image_url"]["url"][22:]))
    as_input = {"type": "input_image", "image_url": first["image_url"]["url"]}
    listener = socket.create_server(("127.0.0.1", 0))
    urls = [f"http://127.0.0.1:{listener.getsockname()[1]}/a.png?token=secret", "a.png"]
    urls += [(project.folder / "a.png").as_uri(), "data:image/png;base64,AAAA"]
    rows = [
        {"messages": HELLO},
        {"messages": asking(first, "what?")},
        {"messages": asking(second, "what?")},
        {"messages": asking("what?", first)},
        line("response", "responses", input=asking(as_input, "what?")),
        *({"messages": asking({"type": "image_url", "image_url": url})} for url in urls),
    ]
    project.set(logprobs=0, resources={"kernels": "ggml"})
    assert project.write(rows).run().answered == 1
    errors = project.column("error")
    assert all("needs an `mmproj`" in error for error in errors[1:5])
    assert all("never opened" in error and "secret" not in error for error in errors[5:8])

    # The text's answer stays, and the second run has its prompts from the cache.
    model = {"source": tiny, "mmproj": projector(project.folder / "p.gguf")}
    assert project.set(models=model).run(limit=1).answered == 1
    with monkeypatch.context() as patch:
        patch.delattr(Renderer, "add")
        project.run()
    assert project.logged() == 8 + 4
    assert "an image in the messages is not a whole" in project.column("error")[8]
    scores = [logprobs[0]["logprob"] for logprobs in project.column("logprobs")[1:5]]
    assert len(set(scores[:3])) == 3 and scores[3] == scores[0]
    listener.setblocking(False)
    with listener, pytest.raises(BlockingIOError):
        listener.accept()

    # Another projector gives other answers, but only to images.
    with model["mmproj"].open("ab") as file:
        file.write(bytes(32))
    assert batchllm.status(project.job).pending == 5


def test_each_item_gets_its_own_image(project, tiny):
    for seed in (0, 1):
        url = image_part(seed)["image_url"]["url"]
        (project.folder / f"{seed}.png").write_bytes(base64.b64decode(url[22:]))
    project.set(models={"source": tiny, "mmproj": projector(project.folder / "p.gguf")})
    project.set(prompt="what?", images="photos", resources={"kernels": "ggml"})
    project.write([{"photos": [f"{n}.png"]} for n in (0, 1)]).run()
    alone = project.column("output")
    project.set(each="photos").write([{"photos": ["1.png", "0.png"]}])
    assert project.run().rows == 0 and project.column("output") == alone[::-1]
    assert load_job(project.set(images="item").job).steps[0].image_columns == ["photos"]
    with pytest.raises(batchllm.errors.SpecError, match="just a column's name"):
        load_job(project.set(each="photos[:1]").job)
