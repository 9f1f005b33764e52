"""Some of Ollama's files work only with the patches that Ollama applies as it loads them.

llama.cpp fails on most of these. The others load, and answer worse.
"""

import re
from pathlib import Path

from batchllm.engine.llama.gguf_header import read_keys, read_tensors
from batchllm.errors import ModelError

FROM_THE_HUB = "Use a GGUF repository of the same model, as in `hf:OWNER/REPO-GGUF:Q4_K_M`."
_OWN_ARCHITECTURES = {
    *("gptoss", "qwen25vl", "glm4moelite", "glmocr", "deepseekocr", "olmo3", "nemotron_h_omni"),
}
# After the architecture's name.
_OWN_KEYS = re.compile(
    r"\w+\.(vision\.|mm\.|rope\.(global|local|swa)\.|rope\.mrope_interleaved|ssm\.v_head_reordered"
    r"|image_token_id|rope\.scaling(_beta|\.beta_fast|\.mscale_all_dim))"
)
# Encoders and draft layers, which llama.cpp expects in files of their own.
_OWN_TENSORS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")


def is_a_blob(path: str) -> bool:
    return bool(re.fullmatch(r"sha256-[0-9a-f]{64}", Path(path).resolve().name))


def refuse_if_patched(path: str) -> None:
    if is_a_blob(path) and _needs_patches(path):
        raise ModelError(
            f"{path} is in a form of Ollama's own, which llama.cpp cannot run or runs wrongly. "
            + FROM_THE_HUB
        )


def _needs_patches(path: str) -> bool:
    keys = read_keys(path)
    architecture = keys.get("general.architecture")
    if architecture in _OWN_ARCHITECTURES or any(map(_OWN_KEYS.match, keys)):
        return True
    if architecture == "gemma3" and "tokenizer.ggml.add_padding_token" in keys:
        return True
    if architecture == "gemma4" and keys.get("tokenizer.ggml.model") == "llama":
        return True
    is_llama_3 = "<|start_header_id|>" in (keys.get("tokenizer.chat_template") or "")
    if is_llama_3 and keys.get("tokenizer.ggml.pre") == "default":
        return True
    return any(tensor.name.startswith(_OWN_TENSORS) for tensor in read_tensors(path))
