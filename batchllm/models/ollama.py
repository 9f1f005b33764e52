"""Models in a local Ollama store, read where they are."""

import json
import os
from pathlib import Path

from batchllm.errors import ModelError, did_you_mean
from batchllm.records import Modelfile, ModelFiles

_REGISTRY, _NAMESPACE = "registry.ollama.ai", "library"


def stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    system_wide = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models")
    return [Path.home() / ".ollama" / "models", *map(Path, system_wide)]


def find(name: str, role: str = "model") -> ModelFiles:
    """The files of a model, or only its projector or adapter."""
    blobs = _blobs(name)
    if role == "model":
        return ModelFiles(blobs["model"], blobs.get("projector"), blobs.get("adapter"))
    layer = "projector" if role == "mmproj" else "adapter"
    if layer not in blobs:
        raise ModelError(f"Ollama's {name} has no {layer}. Name a GGUF file as `{role}`.")
    return ModelFiles(blobs[layer])


def read_modelfile(name: str) -> Modelfile:
    blobs = _blobs(name)
    try:
        texts = {
            layer: Path(blobs[layer]).read_text(encoding="utf-8")
            for layer in ("system", "messages", "params")
            if layer in blobs
        }
        messages = json.loads(texts.get("messages", "[]"))
        return Modelfile(
            texts.get("system", ""),
            [{"role": message["role"], "content": message["content"]} for message in messages],
            dict(json.loads(texts.get("params", "{}"))),
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"Cannot read the Modelfile of {name} ({error}). Pull or create the model again."
        ) from error


def _blobs(name: str) -> dict[str, str]:
    """The path of each of a model's layers, by its kind."""
    manifests = {
        _short_name(path.relative_to(store / "manifests")).lower(): (store, path)
        for store in reversed(stores())
        if os.access(store / "manifests", os.R_OK)
        for path in (store / "manifests").glob("*/*/*/*")
    }
    full = name if ":" in name.rpartition("/")[2] else f"{name}:latest"
    full = full.lower().removeprefix(f"{_REGISTRY}/").removeprefix(f"{_NAMESPACE}/")
    if full not in manifests:
        raise ModelError(
            f"Ollama has no model {name} in {' or '.join(map(str, stores()))}."
            f"{did_you_mean(full, manifests)} Run `ollama pull {name}`, or set OLLAMA_MODELS."
        )
    store, manifest = manifests[full]
    try:
        blobs = {
            layer["mediaType"].rpartition(".")[2]: str(
                store / "blobs" / layer["digest"].replace(":", "-")
            )
            for layer in json.loads(manifest.read_bytes())["layers"]
        }
        return {**blobs, "model": blobs["model"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"{manifest} names no local GGUF weights. Run `ollama pull {name}` again; "
            "cloud models cannot be used."
        ) from error


def _short_name(manifest: Path) -> str:
    name = f"{manifest.parent.as_posix()}:{manifest.name}"
    return name.removeprefix(f"{_REGISTRY}/").removeprefix(f"{_NAMESPACE}/")
