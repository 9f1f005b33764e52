"""Choose a converter: our small one if it can, since it needs no PyTorch, or else llama.cpp's."""

from collections.abc import Callable
from pathlib import Path

from batchllm.errors import ModelError
from batchllm.models import convert as small
from batchllm.models import upstream
from batchllm.models.cache import Note
from batchllm.models.convert.checkpoint import UncheckedError
from batchllm.models.originals import Original
from batchllm.models.upstream import launch

_IMAGE_SETTINGS = {"preprocessor_config.json", "processor_config.json"}


def convert(
    original: Original,
    target: Path,
    log: Path,
    note: Note,
    kind: str | None,
    base_config: Callable[[], Path] | None,
) -> None:
    config = "adapter_config.json" if original.role == "lora" else "config.json"
    if config not in original.names:
        raise ModelError(f"{original.label} has no {config}, so it cannot be converted.")
    if original.role == "mmproj" and not _IMAGE_SETTINGS & set(original.names):
        raise ModelError(
            f"{original.label} cannot see images: it has no preprocessor_config.json. Use a "
            "vision model, saved with its processor, or name its projector as `mmproj`."
        )
    if original.role == "model" and _the_small_one_converts(original, target):
        return
    if not upstream.is_installed():
        raise ModelError(
            f"Converting {original} needs an extra. {upstream.INSTALL}\n"
            "Or name a GGUF file of it, as in hf:OWNER/REPO-GGUF:Q4_K_M."
        )
    launch.convert(original, target, log, note, kind, base_config() if base_config else None)


def _the_small_one_converts(original: Original, target: Path) -> bool:
    if not any(
        name.startswith("model") and name.endswith(".safetensors") for name in original.names
    ):
        return False
    try:
        small.describe(original.without_weights())
        small.convert(original.fetch(original.names), target)
    except UncheckedError:
        return False
    return True
