import hashlib
import io
import json
import shutil
import tarfile
import tomllib
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from project import ROOT, SMOL, prompts

import batchllm
from batchllm.models import upstream
from batchllm.models.originals import files_to_convert
from batchllm.models.sources import Resolver
from batchllm.models.upstream.source import VERSION, llama_source

# A stored answer's key holds this hash, so a converter that wrote other bytes would orphan it.
CONVERTED_SHA256 = "b061971c7c2aeff441cf3199a16aec60fb0de93a2a2b7c26a66df37b0b163cef"
COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


@pytest.fixture
def checkpoint(tmp_path, smol):
    source = snapshot_download(
        SMOL[3:], revision=COMMIT, allow_patterns=["*.json", "model.safetensors"]
    )
    return Path(
        shutil.copytree(source, tmp_path / "smol", copy_function=lambda a, b: Path(b).symlink_to(a))
    )


def test_a_local_folder_is_converted_once_at_its_own_precision(project, checkpoint):
    project.set(models="smol").write(prompts(1))
    (model,) = batchllm.plan(project.job)["models"]
    path = Path(model["path"])
    assert model["weight_format"] == "BF16"
    assert hashlib.sha256(path.read_bytes()).hexdigest() == CONVERTED_SHA256
    written = path.stat().st_mtime_ns
    assert (
        batchllm.plan(project.set(models="smol:q4_0").job)["models"][0]["weight_format"] == "Q4_0"
    )
    assert path.stat().st_mtime_ns == written


@pytest.fixture
def resolver(monkeypatch):
    """As it is without the extra."""
    monkeypatch.setattr(upstream, "is_installed", lambda: False)
    return Resolver(print, quantize=print)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("config.json", {"architectures": ["Qwen2ForCausalLM"]}),
        ("config.json", {"rope_scaling": {"rope_type": "llama3"}}),
        ("config.json", {"rope_parameters": {"rope_type": "yarn"}}),
        ("config.json", {"quantization_config": {"bits": 4}}),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Metaspace"}}),
    ],
)
def test_what_was_not_checked_needs_the_extra(checkpoint, resolver, name, change):
    changed = {**json.loads((checkpoint / name).read_text()), **change}
    (checkpoint / name).unlink()
    (checkpoint / name).write_text(json.dumps(changed))
    with pytest.raises(batchllm.ModelError, match=r"pip install '\.\[convert\]'"):
        resolver.files(str(checkpoint), None, None)


def test_a_source_in_the_wrong_role_is_explained(project, checkpoint, resolver, tiny):
    adapter = project.folder / "adapter"
    adapter.mkdir()
    (adapter / "adapter_model.safetensors").touch()
    for sources, hint in [
        ((adapter, None, None), "is an adapter. Name it beside its model"),
        ((tiny, None, checkpoint), "is a whole model"),
        ((tiny, None, adapter), "has no adapter_config.json"),
        ((tiny, checkpoint, None), "cannot see images"),
        ((tiny, f"{checkpoint}:Q4_K_M", None), "Use one of F32, F16, BF16, Q8_0"),
    ]:
        with pytest.raises(batchllm.ModelError, match=hint):
            resolver.files(*(source and str(source) for source in sources))
    with pytest.raises(batchllm.SpecError, match="needs an `mmproj`"):
        project.set(images="prompt").write(prompts(1)).run()


def test_the_converter_gets_a_models_data_and_nothing_else():
    data = ["2_Dense/model.safetensors", "config.json", "model.safetensors", "tokenizer.json"]
    others = ["modeling.py", "training_args.bin", "pytorch_model.bin", "checkpoint-9/config.json"]
    assert files_to_convert([*others, *data, "merges.txt"], "model") == data


def test_the_source_release_is_that_of_the_bindings():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"llama-cpp-python=={VERSION}" in project["dependencies"]


def test_a_source_release_with_another_hash_is_not_opened(tmp_path, monkeypatch):
    code = f"open({str(tmp_path / 'marker')!r}, 'w').close()".encode()
    with tarfile.open(tmp_path / f"llama_cpp_python-{VERSION}.tar.gz", "w:gz") as archive:
        entry = tarfile.TarInfo(f"llama_cpp_python-{VERSION}/setup.py")
        entry.size = len(code)
        archive.addfile(entry, io.BytesIO(code))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("BATCHLLM_CACHE", str(tmp_path / "cache"))
    with pytest.raises(batchllm.ModelError, match="has the wrong hash"):
        llama_source()
    assert not (tmp_path / "marker").exists()
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["pip.log"]
