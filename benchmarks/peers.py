"""The peers that can answer a workload on a model, each behind the same small interface."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import contenders
import sweeps
from contenders import Outcome
from llama_source import llama_server
from random_models import SHAPES, random_gguf
from workloads import Workload

DEFAULT_PEERS = ["llama-server", "openvino", "sentence-transformers"]
ALL_PEERS = [*DEFAULT_PEERS, "ollama", "llama-loop"]


@dataclass(frozen=True)
class Model:
    name: str
    entry: dict  # as in a job's `models`
    original: str | Path | None = None  # for peers that read no GGUF: a repository or a random file

    @property
    def is_random(self) -> bool:
        return self.name.startswith("random:")


@dataclass(frozen=True)
class Peer:
    settings: list[str]
    run: Callable[[Workload, str], Outcome]


def find_model(source: str, mmproj: Path | None) -> Model:
    """`source` is random:SHAPE[:LAYERS], a job's source such as hf:REPO:QUANT, or a path."""
    images = {"mmproj": str(mmproj.absolute())} if mmproj else {}
    scheme, _, rest = source.partition(":")
    name, _, detail = rest.partition(":")
    if scheme == "random":
        if name not in SHAPES:
            raise SystemExit(f"There is no shape {name!r}. Choose from {', '.join(SHAPES)}.")
        path = random_gguf(name, layers=int(detail) if detail else None)
        return Model(source, {"source": str(path)}, path if SHAPES[name].arch == "llama" else None)
    if not rest:
        return Model(Path(source).name, {"source": str(Path(source).absolute()), **images})
    has_safetensors = scheme == "hf" and "gguf" not in rest.lower()
    return Model(source, {"source": source, **images}, name if has_safetensors else None)


def device_of(plan: dict) -> str:
    return "cpu" if plan["workers"][0]["device"] == "cpu" else "gpu"


def able_peers(
    workload: Workload, model: Model, plan: dict, server: Path | None, ollama: Path | None
) -> dict[str, Peer]:
    """`plan` is batchllm's plan for the model, which knows its file, device and longest row."""
    gguf = {**model.entry, "source": plan["path"]}
    device = device_of(plan)
    context = -(-plan["tokens"]["longest_row"] // 256) * 256
    if "max_tokens" in workload.settings:
        context += 256

    def serve(rows: Workload, flags: str) -> Outcome:
        binary = server or llama_server(cuda=device == "gpu")
        return contenders.run_server(rows, gguf, binary, flags, context)

    peers = {
        "llama-server": Peer(sweeps.LLAMA_SERVER["embed" if workload.embeds else device], serve)
    }
    if workload.reranks:  # llama-server gives a BERT no token types, and so other scores
        peers = {}
    is_pooled = workload.embeds or workload.reranks
    writes_from_text = not is_pooled and "images" not in workload.settings
    has_original_on_cpu = model.original and device == "cpu"
    if has_original_on_cpu and writes_from_text:
        peers["openvino"] = Peer(
            sweeps.OPENVINO,
            lambda rows, setting: contenders.run_openvino(rows, model.original, setting),
        )
    if has_original_on_cpu and is_pooled and not model.is_random:
        peers["sentence-transformers"] = Peer(
            sweeps.SENTENCE_TRANSFORMERS,
            lambda rows, setting: contenders.run_sentence_transformers(
                rows, model.original, setting
            ),
        )
    if writes_from_text and ollama:
        peers["ollama"] = Peer(
            ["8 parallel"], lambda rows, _: contenders.run_ollama(rows, gguf, ollama, context)
        )
    if writes_from_text:
        peers["llama-loop"] = Peer(
            ["one row at a time"], lambda rows, _: contenders.run_llama_loop(rows, gguf, context)
        )
    return peers
