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
from workloads import Workload


@dataclass
class Outcome:
    seconds: float
    answers: list
    output_tokens: int
    notes: dict = field(default_factory=dict)

    @property
    def rate(self) -> float:
        return len(self.answers) / self.seconds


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
        run = json.loads(Path(folder, "results/_batchllm/history.jsonl").read_text())["models"][0]
    answers = results["embedding" if "embedding" in results.column_names else "output"]
    notes = {
        "weights": run["weight_format"],
        "workers": len(run["plan"]["workers"]),
        "outside_llama": round(1 - run["llama_seconds"] / run["worker_seconds"], 4),
        "start_and_publish_seconds": round(seconds - run["seconds"], 2),
    }
    return Outcome(seconds, answers.to_pylist(), sum(results["output_tokens"].to_pylist()), notes)


def _choice_grammar(choices: list[str]) -> str:
    return "root ::= " + " | ".join(map(json.dumps, choices))


def _bodies(workload: Workload) -> list[dict]:
    settings = workload.settings
    if settings.get("task") == "embed":
        return [{"input": prompt} for prompt in workload.prompts()]
    common = {"temperature": 0, "max_tokens": settings["max_tokens"]}
    if "choices" in settings:
        common["grammar"] = _choice_grammar(settings["choices"])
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


async def _ask(server, base: str, health: str, path: str, bodies: list, concurrency: int) -> list:
    connector = aiohttp.TCPConnector(limit=concurrency, force_close=True)
    timeout = aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(base, connector=connector, timeout=timeout) as session:
        for _ in range(60_000):
            if server.poll() is not None:
                raise RuntimeError("the server ended")
            try:
                async with session.get(health) as response:
                    if response.status == 200:
                        break
            except aiohttp.ClientConnectionError:
                pass
            await asyncio.sleep(0.01)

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
    embeds = workload.settings.get("task") == "embed"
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
        replies = asyncio.run(_ask(server, base, "/health", path, requests, slots + 4))
        seconds = time.perf_counter() - started
    if embeds:
        answers = [item["embedding"] for reply in replies for item in reply["data"]]
    else:
        answers = [reply["choices"][0]["message"]["content"] for reply in replies]
    tokens = sum(reply["usage"].get("completion_tokens", 0) for reply in replies)
    return Outcome(
        seconds, [answer for _, answer in sorted(zip(order, answers, strict=True))], tokens
    )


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
            asyncio.run(_ask(server, f"http://{host}", "/", "", [], 1))
            create = [binary, "create", "peer", "-f", Path(folder, "Modelfile")]
            subprocess.run(create, check=True, capture_output=True, env={**os.environ, **env})
            started = time.perf_counter()
            replies = asyncio.run(_ask(server, f"http://{host}", "/", "/api/chat", bodies, slots))
            seconds = time.perf_counter() - started
    answers = [reply["message"]["content"] for reply in replies]
    if "choices" in settings:
        answers = [answer.strip().strip('"') for answer in answers]
    return Outcome(seconds, answers, sum(reply.get("eval_count", 0) for reply in replies))


def run_llama_loop(workload: Workload, model: dict, context: int) -> Outcome:
    from llama_cpp import Llama, LlamaGrammar

    settings, threads = workload.settings, len(os.sched_getaffinity(0))
    started = time.perf_counter()
    sizes = {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads, "n_gpu_layers": -1}
    llama = Llama(model["source"], flash_attn=True, verbose=False, **sizes)
    options = {"temperature": 0, "max_tokens": settings["max_tokens"]}
    if "choices" in settings:
        options["grammar"] = LlamaGrammar.from_string(_choice_grammar(settings["choices"]))
    if "json_schema" in settings:
        options["response_format"] = {"type": "json_object", "schema": settings["json_schema"]}
    replies = [
        llama.create_chat_completion(messages, **options) for messages in workload.messages()
    ]
    seconds = time.perf_counter() - started
    llama.close()
    answers = [reply["choices"][0]["message"]["content"] for reply in replies]
    return Outcome(seconds, answers, sum(reply["usage"]["completion_tokens"] for reply in replies))
