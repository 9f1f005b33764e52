import hashlib
import json
import shutil

import numpy as np
import pytest
from project import prompts
from tiny_models import random_model

import batchllm

MODELFILE = {
    "system": "Be {{ brief }}.",
    "messages": json.dumps(
        [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    ),
    "params": json.dumps({"num_predict": 3, "temperature": 5, "num_ctx": 9, "top_k": -1}),
}


@pytest.fixture
def create(project, monkeypatch):
    """Puts the model `tiny` into an Ollama store, and returns the path of its weights."""
    store = project.folder / "store"
    manifest = store / "manifests/registry.ollama.ai/library/tiny/latest"
    manifest.parent.mkdir(parents=True)
    (store / "blobs").mkdir()
    monkeypatch.setenv("OLLAMA_MODELS", str(store))

    def created(weights, **texts):
        layers = []
        contents = {"model": weights.read_bytes()} | {k: text.encode() for k, text in texts.items()}
        for kind, content in contents.items():
            digest = hashlib.sha256(content).hexdigest()
            (store / f"blobs/sha256-{digest}").write_bytes(content)
            media_type = f"application/vnd.ollama.image.{kind}"
            layers.append({"mediaType": media_type, "digest": f"sha256:{digest}"})
        manifest.write_text(json.dumps({"layers": layers}))
        return store / "blobs" / layers[0]["digest"].replace(":", "-")

    project.write(prompts(2))
    return created


def test_an_ollama_model_is_read_in_place(project, tiny, create):
    blob = create(tiny)
    project.run()
    project.set(models="ollama:tiny")
    assert batchllm.plan(project.job)["models"][0]["path"] == str(blob)
    assert project.run().rows == 0  # the same content
    with pytest.raises(batchllm.ModelError, match=r"tiny:latest.*ollama pull"):
        project.set(models="ollama:tiyn").run()


def test_a_modelfile_gives_the_defaults_and_the_job_overrides_them(project, tiny, create):
    create(tiny, **MODELFILE)
    project.set(models="ollama:tiny", max_tokens=None).run()
    with_modelfile = project.column("output")
    assert "Be {{ brief }}." in project.cli("try").stdout
    start = [{"role": "system", "content": MODELFILE["system"]}, *json.loads(MODELFILE["messages"])]
    rows = [{"messages": [*start, {"role": "user", "content": r["prompt"]}]} for r in prompts(2)]
    assert project.set(models=tiny, max_tokens=3, temperature=5).write(rows).run().rows == 0
    assert project.column("output") == with_modelfile and len(with_modelfile[0]) == 3

    project.set(models="ollama:tiny", system="Mine.", max_tokens=5).write(prompts(2)).run()
    shown = project.cli("try").stdout
    assert "Mine." in shown and "brief" not in shown and len(project.column("output")[0]) == 5
    shutil.rmtree(project.folder / "store")
    assert batchllm.status(project.job).done == 2


def test_a_modelfiles_temperature_does_not_make_labels_random(project, tiny, create):
    create(tiny, params=MODELFILE["params"])
    project.set(choices=["m", "n"]).run()
    assert project.set(models="ollama:tiny").run().rows == 0


def test_answers_stored_without_the_modelfile_stay_until_they_are_deleted(project, tiny, create):
    create(tiny)
    project.set(models="ollama:tiny").run()
    manifest = json.loads((project.state / "manifest.json").read_text())
    del manifest["tasks"]["tiny"]["modelfile"], manifest["checksum"]  # as version 0.1.0 wrote it
    (project.state / "manifest.json").write_text(json.dumps(manifest))
    create(tiny, **MODELFILE)
    for count in (3, 4):
        assert project.write(prompts(count)).run().rows == 1
    (project.folder / "store").rename(project.folder / "away")
    assert batchllm.status(project.job).done == 4
    (project.folder / "away").rename(project.folder / "store")
    assert project.set(models={"source": "ollama:tiny", "name": "renamed"}).run().rows == 0
    shutil.rmtree(project.cli().stderr.partition("delete ")[2].partition(".\n")[0])
    assert project.run().rows == 4 and project.run().rows == 0
    assert "brief" in project.cli("try").stdout


@pytest.mark.parametrize(
    "change",
    [
        lambda writer: writer.kv_data[0].pop("tokenizer.ggml.pre"),
        lambda writer: writer.add_string("general.architecture", "gptoss"),
        lambda writer: writer.add_string("general.architecture", "not-known-yet"),
        lambda writer: writer.add_float32("llama.rope.global.freq_base", 1e6),
        lambda writer: writer.add_bool("llama.ssm.v_head_reordered", True),
        lambda writer: writer.add_tensor("v.patch_embd.weight", np.zeros(8, np.float32)),
    ],
)
def test_a_blob_that_only_ollama_runs_right_is_refused(project, create, change):
    create(random_model(project.folder / "m.gguf", change=change))
    with pytest.raises(batchllm.ModelError, match="hf:OWNER/REPO"):
        project.set(models="ollama:tiny").run()
