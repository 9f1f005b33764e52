"""A model, projector or adapter in the Transformers layout, and which of its files count."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from batchllm.errors import ModelError

Role = Literal["model", "mmproj", "lora"]
# Data only: no pattern here lets a .py file through.
_DESCRIPTIONS = (
    r"([^/]+|\d_\w+/config)\.json|(additional_chat_templates/)?[^/]+\.jinja|README\.md"
    r"|[^/]+\.(model|tiktoken)|tokenizer\.(model\.v\d+|jsonl)|\d_\w+/model\.safetensors"
)
_VOCABULARIES = r"[^/]*(vocab|merges)[^/]*\.txt"  # tokenizer.json replaces them
# Of each list, the first kind that is there is taken.
_MODEL_WEIGHTS = (r"model[^/]*\.safetensors", r"pytorch_model[^/]*\.(safetensors|bin)")
_ADAPTER_WEIGHTS = (r"adapter_model\.safetensors", r"adapter_model\.bin")


@dataclass(frozen=True)
class Original:
    label: str  # the folder or the repository
    role: Role
    names: list[str]
    fetch: Callable[[list[str]], Path]  # gives the folder, once it has these files

    def __str__(self) -> str:
        part = {"model": "", "mmproj": "the projector of ", "lora": "the adapter "}[self.role]
        return part + self.label

    def without_weights(self) -> Path:
        """The small files show whether the weights are worth downloading."""
        return self.fetch(
            [name for name in self.names if not name.endswith((".safetensors", ".bin"))]
        )


def files_to_convert(names: list[str], role: Role) -> list[str]:
    """Empty if the weights are not among them."""

    def matching(pattern: str) -> list[str]:
        return [name for name in names if re.fullmatch(pattern, name)]

    kinds = _ADAPTER_WEIGHTS if role == "lora" else _MODEL_WEIGHTS
    if not (weights := next(filter(None, map(matching, kinds)), None)):
        return []
    if role == "lora":
        return sorted(weights + matching(r"adapter_config\.json"))
    vocabularies = [] if "tokenizer.json" in names else matching(_VOCABULARIES)
    return sorted(weights + vocabularies + matching(_DESCRIPTIONS))


def refuse_another_role(label: str, names: list[str], role: Role) -> None:
    if role != "lora" and files_to_convert(names, "lora"):
        raise ModelError(
            f"{label} is an adapter. Name it beside its model: {{source: MODEL, lora: ADAPTER}}."
        )
    if role == "lora" and files_to_convert(names, "model"):
        raise ModelError(f"{label} is a whole model, and no adapter. Name it as `source`.")


def read_json(path: Path, kind: type = dict) -> Any:
    """Empty if there is no such file."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return kind()
    except ValueError as error:
        raise ModelError(f"{path} is damaged ({error}). Fetch it again.") from error
    if not isinstance(value, kind):
        raise ModelError(f"{path} is damaged (it holds the wrong kind of JSON). Fetch it again.")
    return value
