"""Start llama.cpp's converter on a folder that holds a model's data and none of its code."""

import re
from pathlib import Path

from gguf.utility import SafetensorsLocal

from batchllm.errors import ModelError
from batchllm.interpreter import python_command
from batchllm.models.cache import Note, scratch_folder
from batchllm.models.originals import Original, read_json
from batchllm.models.upstream.process import run_logged
from batchllm.models.upstream.source import llama_source

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",  # a pickle may hold tensors, and may call nothing
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONUNBUFFERED": "1",  # so that the log's last line is the last one written
    "PYTHONUTF8": "1",
}


def convert(
    original: Original, target: Path, log: Path, note: Note, kind: str | None, base: Path | None
) -> None:
    """`kind` is the number format, if not the weights' own. `base` is an adapter's config.json."""
    source = llama_source(note)
    folder = original.fetch(original.names)
    with scratch_folder(log.with_suffix(".work")) as scratch:
        staged = _staged(folder, original.names, scratch, base or folder / "config.json")
        script, output = "convert_hf_to_gguf.py", scratch / "output.gguf"
        options = ["--outfile", str(output), "--outtype", kind or _own_precision(staged)]
        if base:
            script = "convert_lora_to_gguf.py"
            options += ["--base", str(_staged(base.parent, [base.name], scratch / "base", base))]
        elif original.role == "mmproj":
            options.append("--mmproj")
        else:
            options.append("--sentence-transformers-dense-modules")
        command = [*python_command(f"{__package__}.child"), str(source / script)]
        if failure := run_logged([*command, *options, str(staged)], log, _ENVIRONMENT):
            raise ModelError(f"Cannot convert {original}: {failure}")
        output.replace(target)


def _staged(folder: Path, names: list[str], scratch: Path, config: Path) -> Path:
    """Links, in a folder named for the kind of model.

    The converter writes the folder's name into the file. With the user's own name for it, a
    renamed folder would be another model, and lose its answers.
    """
    model_type = re.sub(r"\W", "-", str(read_json(config).get("model_type") or "model"))
    staged = scratch / "input" / model_type
    for name in names:
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).symlink_to((folder / name).resolve())
    return staged


def _own_precision(folder: Path) -> str:
    """The converter's `auto` chooses between the two 16-bit formats only."""
    kinds: set[str] = set()
    for path in folder.glob("*.safetensors"):
        try:
            with SafetensorsLocal(path) as stored:
                kinds |= {tensor.dtype for tensor in stored.values()}
        except ValueError as error:
            raise ModelError(f"{path.resolve()} is damaged ({error}). Fetch it again.") from error
    return "f32" if {kind for kind in kinds if "F" in kind} == {"F32"} else "auto"
