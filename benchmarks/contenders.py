"""Each contender answers a workload, and is timed from the start of its process."""

import asyncio
import base64
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import pyarrow.parquet as pq
from openvino_models import openvino_model
from peer_environment import script_command
from workloads import Workload

from batchllm.task_kinds import TASK_KINDS


@dataclass
class Outcome:
    seconds: float
    answers: list
    output_tokens: int
    notes: dict = field(default_factory=dict)
    loading_seconds: float = 0  # the part of `seconds` in which no request could be served
    prompt_tokens: int = 0

    @property
    def rate(self) -> float:
        return len(self.answers) / self.seconds

    @property
    def loaded_rate(self) -> float:
        return len(self.answers) / (self.seconds - self.loading_seconds)


def read_into_page_cache(path: Path) -> None:
    """Or the first contender to open the file would be the only one to wait for the disk."""
    with path.open("rb") as file:
        while file.read(2**24):
            pass


def run_batchllm(workload: Workload, model: dict, api=False) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        job = workload.write_job(Path(folder), models=[model])
        command = ["-m", "batchllm", "run", "--quiet", job]
        if api:
            command = ["-c", "import batchllm, sys; batchllm.run(sys.argv[1], progress=False)", job]
        started = time.perf_counter()
        subprocess.run([sys.executable, *command], check=True)
        seconds = time.perf_counter() - started
        results = pq.read_table(Path(folder, "results/results.parquet"))
        history = json.loads(Path(folder, "results/_batchllm/history.jsonl").read_text())
    run = history["models"][0]
    answers = results[TASK_KINDS[workload.settings.get("task", "generate")].column]
    computed_tokens = history["prompt_tokens"] - history["cached_tokens"] + history["output_tokens"]
    notes = {
        "weights": run["weight_format"],
        "workers": len(run["plan"]["workers"]),
        "outside_llama": round(1 - run["llama_seconds"] / run["worker_seconds"], 4),
        "start_and_publish_seconds": round(seconds - run["seconds"], 2),
        "computed_tokens_per_second": round(computed_tokens / run["seconds"], 1),
    }
    return Outcome(
        seconds,
        answers.to_pylist(),
        output_tokens=sum(results["output_tokens"].to_pylist()),
        notes=notes,
        loading_seconds=notes["start_and_publish_seconds"],
        prompt_tokens=sum(results["prompt_tokens"].to_pylist()),
    )


def _bodies(workload: Workload) -> list[dict]:
    settings = workload.settings
    if workload.embeds:
        return [{"input": prompt} for prompt in workload.prompts()]
    common = {"temperature": 0, "max_tokens": settings["max_tokens"]}
    if "choices" in settings:
        common["grammar"] = workload.choice_grammar()
    if "json_schema" in settings:
        schema = {"name": "answer", "schema": settings["json_schema"]}
        common["response_format"] = {"type": "json_schema", "json_schema": schema}
    bodies = [{**common, "messages": messages} for messages in workload.messages()]
    for body, row in zip(bodies, workload.rows, strict=True) if "images" in settings else ():
        data = base64.b64encode(Path(row[settings["images"]]).read_bytes()).decode()
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        user = body["messages"][-1]
        user["content"] = [image, {"type": "text", "text": user["content"]}]
    return bodies


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command: list, env: dict | None = None):
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(
            command, stdout=log, stderr=log, env={**os.environ, **(env or {})}
        )
        try:
            yield server
        except Exception:
            log.seek(max(0, log.tell() - 2000))
            print(log.read().decode(errors="replace"), file=sys.stderr)
            raise
        finally:
            server.terminate()
            server.wait()


async def _wait_until_ready(server: subprocess.Popen, health: str) -> None:
    async with aiohttp.ClientSession() as session:
        for _ in range(60_000):
            if server.poll() is not None:
                raise RuntimeError("the server ended")
            try:
                async with session.get(health) as response:
                    if response.status == 200:
                        return
            except aiohttp.ClientConnectionError:
                pass
            await asyncio.sleep(0.01)
    raise RuntimeError("the server did not become ready")


async def _ask(base: str, path: str, bodies: list, concurrency: int) -> list:
    connector = aiohttp.TCPConnector(limit=concurrency, force_close=True)
    timeout = aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(base, connector=connector, timeout=timeout) as session:

        async def post(body: dict) -> dict:
            async with session.post(path, json=body) as response:
                if response.status == 500 and path == "/v1/chat/completions":
                    # Random weights can write what the server's parser refuses. The work is done.
                    print("  the server could not parse one of its answers", file=sys.stderr)
                    return {"choices": [{"message": {"content": ""}}], "usage": {}}
                if response.status != 200:
                    raise RuntimeError(await response.text())
                return await response.json()

        return await asyncio.gather(*map(post, bodies))


def run_server(workload: Workload, model: dict, binary: Path, flags: str, context: int) -> Outcome:
    """`flags` may end in `sorted`, for a client that sends its prompts in sorted order."""
    words = flags.removesuffix("sorted").split()
    slots = int(words[words.index("-np") + 1])
    embeds = workload.embeds
    threads = str(len(os.sched_getaffinity(0)))
    port = free_port()
    command = [binary, "-m", model["source"], "--host", "127.0.0.1", "--port", str(port)]
    command += ["-t", threads, "-c", str(slots * context), "--threads-http", str(slots + 8), *words]
    command += ["--embeddings"] * embeds + (
        ["--mmproj", model["mmproj"]] if "mmproj" in model else []
    )
    bodies = _bodies(workload)
    order = list(range(len(bodies)))
    if flags.endswith("sorted"):
        order.sort(key=lambda index: json.dumps(bodies[index]))
    requests = [bodies[index] for index in order]
    if embeds:  # the API takes many texts a request, and a good client uses that
        starts = range(0, len(requests), slots)
        requests = [{"input": [body["input"] for body in requests[n : n + slots]]} for n in starts]
    path = "/v1/embeddings" if embeds else "/v1/chat/completions"
    started = time.perf_counter()
    with serving(command) as server:
        base = f"http://127.0.0.1:{port}"
        asyncio.run(_wait_until_ready(server, f"{base}/health"))
        loading_seconds = time.perf_counter() - started
        replies = asyncio.run(_ask(base, path, requests, slots + 4))
        seconds = time.perf_counter() - started
    if embeds:
        answers = [item["embedding"] for reply in replies for item in reply["data"]]
    else:
        answers = [reply["choices"][0]["message"]["content"] for reply in replies]
    return Outcome(
        seconds,
        [answer for _, answer in sorted(zip(order, answers, strict=True))],
        output_tokens=sum(reply["usage"].get("completion_tokens", 0) for reply in replies),
        loading_seconds=loading_seconds,
        prompt_tokens=sum(reply["usage"].get("prompt_tokens", 0) for reply in replies),
    )


def _parse(setting: str) -> dict:
    return dict(word.split("=") for word in setting.split())


def _run_script(name: str, request: dict) -> Outcome:
    """The clock stops when the script has its answers: writing them as JSON is our affair."""
    command = script_command(name)
    with tempfile.TemporaryDirectory() as folder:
        request_file, reply_file = Path(folder, "request.json"), Path(folder, "reply.json")
        request_file.write_text(json.dumps(request))
        started = time.time()  # a clock that both processes share
        subprocess.run([*command, request_file, reply_file], check=True, stdout=sys.stderr)
        reply = json.loads(reply_file.read_text())
    return Outcome(
        reply["done_at"] - started,
        reply["answers"],
        output_tokens=reply.get("output_tokens", 0),
        loading_seconds=reply["ready_at"] - started,
        prompt_tokens=reply.get("prompt_tokens", 0),
    )


def run_openvino(workload: Workload, original: str | Path, setting: str) -> Outcome:
    """`setting` is KEY=VALUE words: slots, batch, cache_gb and OpenVINO's properties."""
    folder = openvino_model(original)
    read_into_page_cache(folder / "openvino_model.bin")
    request = {
        "model": str(folder),
        "setting": _parse(setting),
        "chats": workload.messages(),
        "max_tokens": workload.settings["max_tokens"],
    }
    if "choices" in workload.settings:
        request["constraint"] = {"grammar": workload.choice_grammar()}
    if "json_schema" in workload.settings:
        request["constraint"] = {"json_schema": json.dumps(workload.settings["json_schema"])}
    return _run_script("answer_with_openvino.py", request)


def run_sentence_transformers(workload: Workload, repository: str, setting: str) -> Outcome:
    """`setting` is KEY=VALUE words: dtype and batch."""
    request = {"model": repository, "setting": _parse(setting), "texts": workload.prompts()}
    request |= {"queries": workload.prompts("query")} if workload.reranks else {}
    return _run_script("ask_sentence_transformers.py", request)


def run_ollama(workload: Workload, model: dict, binary: Path, context: int, slots=8) -> Outcome:
    settings = workload.settings
    options = {"temperature": 0, "num_predict": settings["max_tokens"], "num_ctx": context}
    options |= {"num_thread": len(os.sched_getaffinity(0)), "repeat_penalty": 1}
    common = {"model": "peer", "stream": False, "options": options}
    if schema := settings.get("json_schema") or (
        "choices" in settings and {"enum": settings["choices"]}
    ):
        common["format"] = schema
    bodies = [{**common, "messages": messages} for messages in workload.messages()]
    with tempfile.TemporaryDirectory() as folder:
        host = f"127.0.0.1:{free_port()}"
        env = {"OLLAMA_HOST": host, "OLLAMA_MODELS": folder, "HOME": folder, "OLLAMA_NO_CLOUD": "1"}
        Path(folder, "Modelfile").write_text(f"FROM {model['source']}\n")
        with serving([binary, "serve"], {**env, "OLLAMA_NUM_PARALLEL": str(slots)}) as server:
            asyncio.run(_wait_until_ready(server, f"http://{host}/"))
            create = [binary, "create", "peer", "-f", Path(folder, "Modelfile")]
            subprocess.run(create, check=True, capture_output=True, env={**os.environ, **env})
            started = time.perf_counter()
            load = {**common, "messages": []}  # a chat with no messages only loads the model
            asyncio.run(_ask(f"http://{host}", "/api/chat", [load], 1))
            loading_seconds = time.perf_counter() - started
            replies = asyncio.run(_ask(f"http://{host}", "/api/chat", bodies, slots))
            seconds = time.perf_counter() - started
    answers = [reply["message"]["content"] for reply in replies]
    if "choices" in settings:
        answers = [answer.strip().strip('"') for answer in answers]
    tokens = sum(reply.get("eval_count", 0) for reply in replies)
    return Outcome(seconds, answers, tokens, loading_seconds=loading_seconds)


def run_llama_loop(workload: Workload, model: dict, context: int) -> Outcome:
    from llama_cpp import Llama, LlamaGrammar

    settings, threads = workload.settings, len(os.sched_getaffinity(0))
    started = time.perf_counter()
    sizes = {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads, "n_gpu_layers": -1}
    llama = Llama(model["source"], flash_attn=True, verbose=False, **sizes)
    loading_seconds = time.perf_counter() - started
    options = {"temperature": 0, "max_tokens": settings["max_tokens"]}
    if "choices" in settings:
        options["grammar"] = LlamaGrammar.from_string(workload.choice_grammar())
    if "json_schema" in settings:
        options["response_format"] = {"type": "json_object", "schema": settings["json_schema"]}
    replies = [
        llama.create_chat_completion(messages, **options) for messages in workload.messages()
    ]
    seconds = time.perf_counter() - started
    llama.close()
    answers = [reply["choices"][0]["message"]["content"] for reply in replies]
    tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
    return Outcome(seconds, answers, tokens, loading_seconds=loading_seconds)
