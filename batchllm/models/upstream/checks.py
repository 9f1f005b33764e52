"""Refuse what the converter would write with a part left out. This runs in its process."""

import math
from pathlib import Path
from typing import Any

import gguf
from conversion.base import TextModel
from transformers import AutoTokenizer

from batchllm.errors import ModelError
from batchllm.models.originals import read_json
from batchllm.models.upstream.corrections import wrap

_POOLING = {
    "mean": gguf.PoolingType.MEAN,
    "mean_tokens": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "cls_token": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}
_MERGE = "Merge it into its model with PEFT's merge_and_unload, and name that folder as the model"
# Each changes more than llama.cpp's adapters can.
_ADAPTER_OPTIONS = (
    *("use_dora", "lora_bias", "alpha_pattern", "modules_to_save", "trainable_token_indices"),
    *("layer_replication", "alora_invocation_tokens", "invocation_string", "use_qalora"),
)
# The others, such as PiSSA, alter the base model before the training starts.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def install() -> None:
    wrap(TextModel, "write", _write)
    wrap(TextModel, "prepare_metadata", _prepare_metadata)


def _write(model: Any, write: Any) -> None:
    if hasattr(model, "lora_alpha"):
        _check_adapter(model, model.dir_model_card)
    else:
        _check_model(model)
    write(model)


def _check_model(model: Any) -> None:
    if model.hf_arch == "DistilBertForSequenceClassification":
        raise ModelError("its classifier uses ReLU, which llama.cpp's lacks")
    if others := _modules(model).keys() - {"Transformer", "Pooling", "Dense", "Normalize"}:
        raise _cannot_apply(f"{min(others)} module")
    for config in _modules(model).get("Pooling", []):
        if _pooling_mode(config) not in _POOLING:
            raise _cannot_apply(f"pooling ({_pooling_mode(config)})")
    if read_json(model.dir_model / "sentence_bert_config.json").get("do_lower_case"):
        tokenizer = AutoTokenizer.from_pretrained(model.dir_model)
        if tokenizer.encode("A") != tokenizer.encode("a"):
            raise _cannot_apply("do_lower_case")


def _check_adapter(model: Any, folder: Path) -> None:
    config = read_json(folder / "adapter_config.json")
    if config.get("peft_type", "LORA") != "LORA":
        raise ModelError(f"it is of type {config['peft_type']}, and not LoRA. {_MERGE}")
    unusual = [option for option in _ADAPTER_OPTIONS if config.get(option)]
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unusual.append(f"init_lora_weights = {config['init_lora_weights']}")
    if config.get("use_rslora") and config.get("rank_pattern"):
        unusual.append("use_rslora with rank_pattern")
    if unusual:
        raise ModelError(f"llama.cpp's adapters have no {unusual[0]}. {_MERGE}")
    if config.get("use_rslora"):  # it divides by the rank's root, and llama.cpp by the rank
        model.lora_alpha *= math.sqrt(config["r"])

    def keep(item: tuple[str, Any]) -> Any:
        if not (kept := filter_tensors(item)):
            raise ModelError(f"it changes {item[0]}, which is outside the text model. {_MERGE}")
        return kept

    filter_tensors, model.filter_tensors = model.filter_tensors, keep


def _prepare_metadata(model: Any, prepare_metadata: Any, vocab_only: bool) -> None:
    """Its last step before it writes, when all the tensors and settings are known."""
    prepare_metadata(model, vocab_only)
    modules, writer = _modules(model), model.gguf_writer
    # A file without any pooling can still write text, and `task: embed` refuses it.
    pooling = writer.kv_data[0].get(gguf.Keys.LLM.POOLING_TYPE.format(arch=writer.arch))
    for config in modules.get("Pooling", []):
        if pooling and pooling.value != _POOLING[_pooling_mode(config)]:
            raise _cannot_apply(f"pooling ({_pooling_mode(config)})")
    # llama.cpp has Dense modules for a few architectures only, and with no activation.
    dense = modules.get("Dense", [])
    needed = sum(2 if config.get("bias", True) else 1 for config in dense)
    written = sum(name.startswith("dense_") for name in writer.tensors[0])
    linear = all(config.get("activation_function", "").endswith("Identity") for config in dense)
    if written < needed or not linear:
        raise _cannot_apply("Dense module")


def _modules(model: Any) -> dict[str, list[dict[str, Any]]]:
    """The settings of a sentence-transformers model's modules, by their kind."""
    found: dict[str, list[dict[str, Any]]] = {}
    for module in read_json(model.dir_model / "modules.json", list):
        config = read_json(model.dir_model / module["path"] / "config.json")
        found.setdefault(module["type"].rpartition(".")[2], []).append(config)
    return found


def _pooling_mode(config: dict[str, Any]) -> str:
    prefix = "pooling_mode_"
    switched_on = [
        key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]
    ]
    modes = config.get("pooling_mode") or switched_on
    return modes if isinstance(modes, str) else " and ".join(modes)


def _cannot_apply(part: str) -> ModelError:
    return ModelError(f"llama.cpp cannot apply its {part}, so its vectors would be wrong")
