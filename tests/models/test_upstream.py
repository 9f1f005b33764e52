"""llama.cpp's converter, against transformers' outputs. `make test-convert` runs these.

`make test` collects this file too, so PyTorch is imported only inside the tests.
"""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
from project import MINILM, ROOT, SMOL, Project, is_gone, wait_for
from test_sources import hub  # noqa: F401

import batchllm
from batchllm.layout import cache_folder
from batchllm.models.upstream.source import llama_source

pytestmark = pytest.mark.convert
GPT2 = "openai-community/gpt2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "The capital of France is",
    "In 1923,  4567 people, who'd come from Zürich,",
    "def f(x):\n    return",
    "Где моя карта? 日本語のテキスト",
]


def load(name):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(name)


def assert_continues_like(project, source, model, tokenizer, within):
    """The same number of tokens, and the same probabilities for the likeliest next ones."""
    import torch

    project.write([{"prompt": text} for text in TEXTS])
    project.set(models=source, raw=True, max_tokens=1, logprobs=3).run()
    for text, row in zip(TEXTS, project.rows(), strict=True):
        tokens = tokenizer(text, return_tensors="pt")
        with torch.no_grad():
            expected = model.eval()(**tokens).logits[0, -1].log_softmax(-1).topk(3).values
        assert row["prompt_tokens"] == tokens["input_ids"].shape[1]
        found = [entry["logprob"] for entry in row["logprobs"][0]["top"]]
        assert found == pytest.approx(expected.tolist(), abs=within)


def with_adapter(model, folder, **options):
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **options))
    adapted.save_pretrained(folder)
    return adapted


def pulled(output):
    return output.strip().partition(": ")[2]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def small(project):
    """A folder with a random model, which our own converter leaves alone."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=50257, num_attention_heads=2, num_key_value_heads=2, **sizes)
    torch.manual_seed(0)  # so that the tests share one conversion
    LlamaForCausalLM(config).save_pretrained(project.folder / "small")
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(project.folder / "small")
    project.set(models="small", raw=True).write([{"prompt": "Hello"}])
    return project.folder / "small"


def test_gpt2_from_the_hub_then_quantized_and_adapted(project):
    model, tokenizer = load(GPT2)
    assert_continues_like(project, f"hf:{GPT2}", model, tokenizer, within=0.03)
    (plan,) = batchllm.plan(project.set(models=f"hf:{GPT2}:Q4_K_M").job)["models"]
    assert Path(plan["path"]).stat().st_size < 0.25 * 4 * model.num_parameters()
    assert project.run().answered == len(TEXTS)
    options = {"target_modules": ["c_attn", "c_proj"], "lora_alpha": 1, "fan_in_fan_out": True}
    adapted = with_adapter(model, project.folder / "adapter", **options)
    source = {"source": f"hf:{GPT2}", "lora": "adapter"}
    assert_continues_like(project, source, adapted, tokenizer, within=0.03)


def test_a_saved_model_and_its_adapter_keep_their_answers_when_moved(project):
    model, tokenizer = load(SMOL[3:])
    model.save_pretrained(project.folder / "tuned")
    tokenizer.save_pretrained(project.folder / "tuned")
    assert_continues_like(project, "tuned", *load(project.folder / "tuned"), within=0.03)
    plain = project.column("logprobs")

    options = {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 0.5}
    adapted = with_adapter(model, project.folder / "adapter", **options)
    # The base is the job's model, whatever the adapter says.
    edit(project.folder / "adapter/adapter_config.json", base_model_name_or_path="/gone")
    source = {"source": "tuned", "lora": "adapter", "name": "mine"}
    assert_continues_like(project, source, adapted, tokenizer, within=0.03)
    gaps = [
        a[0]["logprob"] - b[0]["logprob"]
        for a, b in zip(plain, project.column("logprobs"), strict=True)
    ]
    assert max(map(abs, gaps)) > 0.15

    (project.folder / "adapter").rename(project.folder / "renamed")
    (project.folder / "renamed/README.md").write_text("---\nlicense: mit\n---\n")
    for converted in (cache_folder() / "converted").glob("local-*-lora-*.gguf"):
        converted.unlink()
    assert project.set(models=source | {"lora": "renamed"}).run().rows == 0


def test_an_adapter_on_a_gguf_file_and_one_that_llama_cpp_cannot_apply(project, small):
    model, tokenizer = load(small)
    adapted = with_adapter(model, project.folder / "adapter", target_modules="all-linear")
    shutil.copy(pulled(project.cli("pull").stdout), project.folder / "small.gguf")
    source = {"source": "small.gguf", "lora": "adapter"}
    assert_continues_like(project, source, adapted, tokenizer, within=0.003)
    edit(project.folder / "adapter/adapter_config.json", alpha_pattern={"q_proj": 64})
    assert "no alpha_pattern. Merge it" in project.cli(code=2).stderr


def test_an_adapter_from_the_hub_is_converted_once(project, small, hub):  # noqa: F811
    with_adapter(load(small)[0], project.folder / "adapter")
    hub.commits[hub.head] = {file.name: file for file in (project.folder / "adapter").iterdir()}
    project.env["BATCHLLM_CACHE"] = str(cache_folder())
    project.set(models={"source": "small", "lora": "hf:acme/tiny"})
    assert "Converting the adapter acme/tiny" in project.cli().stderr
    hub.requests = 0
    assert "Converting" not in project.set(output="elsewhere").cli().stderr
    assert hub.requests == 0


def test_a_multilingual_embedder(project):
    from sentence_transformers import SentenceTransformer

    project.write([{"prompt": text} for text in TEXTS])
    project.set(models=f"hf:{MULTILINGUAL}", task="embed", max_tokens=None).run()
    expected = SentenceTransformer(MULTILINGUAL).encode(TEXTS, normalize_embeddings=True)
    assert (np.array(project.column("embedding")) * expected).sum(axis=1).min() > 0.9999


@pytest.mark.parametrize("part", ["Dense module", "pooling"])
def test_an_embedder_is_not_converted_without_one_of_its_parts(project, part):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling

    encoder, pooling, _ = SentenceTransformer(MINILM[3:])
    rest = [Pooling(384, ("mean", "max"))] if part == "pooling" else [pooling, Dense(384, 8)]
    SentenceTransformer(modules=[encoder, *rest]).save(str(project.folder / "embedder"))
    project.set(models="embedder", task="embed", max_tokens=None).write([{"prompt": "?"}])
    assert f"cannot apply its {part}" in project.cli(code=2).stderr


def test_a_cross_encoder_scores_as_in_sentence_transformers(project):
    from sentence_transformers import CrossEncoder

    query, long = "How many people live in Berlin?", "Berlin is a large city. " * 120
    texts = ["Berlin has 3,520,031 inhabitants.", "Berlin has museums.", "[second 7]", long, *TEXTS]
    pairs = [*((query, text) for text in texts), (long, texts[0]), (long, long[7:])]
    project.write([{"query": first, "prompt": second} for first, second in pairs])
    project.set(task="rerank", query="{{ query }}", truncate=True, max_tokens=None)
    project.set(models=f"hf:{CROSS_ENCODER}").run()
    reference = CrossEncoder(CROSS_ENCODER)
    assert project.column("score") == pytest.approx(reference.predict(pairs).tolist(), abs=0.02)

    # Without a word on its activation, a model's scores go through a sigmoid.
    reference.model.save_pretrained(folder := project.folder / "plain")
    reference.tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    others = {key: config[key] for key in config if not key.startswith(("sbert", "sentence"))}
    (folder / "config.json").write_text(json.dumps(others))
    project.set(models="plain").run()
    expected = CrossEncoder(str(folder)).predict(pairs).tolist()
    assert project.column("score") == pytest.approx(expected, abs=0.005) and min(expected) >= 0


def test_the_rerank_example(tmp_path):
    left_out = shutil.ignore_patterns("results")
    project = Project(shutil.copytree(ROOT / "examples/rerank", tmp_path / "job", ignore=left_out))
    project.cli()
    for question in (project.rows()[:3], project.rows()[3:]):
        assert max(question, key=lambda row: row["score"])["item_index"] == 1


def test_no_code_of_a_model_runs(project, small):
    """The converter loads this architecture's tokenizer with trust_remote_code=True."""
    marker, elsewhere = project.folder / "marker", project.folder / "elsewhere"
    elsewhere.mkdir()
    for folder in (small, elsewhere):
        (folder / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass Own: pass\n")
    edit(small / "config.json", architectures=["DreamModel"], model_type="own")
    edit(small / "config.json", auto_map={"AutoConfig": "custom.Own"})
    for reference in (f"{elsewhere}--custom.Own", "custom.Own"):
        auto_map = {"AutoTokenizer": [reference, None]}
        edit(small / "tokenizer_config.json", auto_map=auto_map, tokenizer_class="Own")
        message = project.cli("pull", code=2).stderr
        assert not marker.exists()
        assert "which batchllm never runs" in message


def test_a_pickle_gives_its_tensors_and_runs_nothing(project, small):
    import torch
    from safetensors.torch import load_file

    class Marking:
        def __reduce__(self):
            return open, (str(project.folder / "marker"), "w")

    tensors = {name: t.clone() for name, t in load_file(small / "model.safetensors").items()}
    (small / "model.safetensors").unlink()
    torch.save(tensors, small / "pytorch_model.bin")
    assert project.run().answered == 1
    torch.save(tensors | {"more": Marking()}, small / "pytorch_model.bin")
    assert "which batchllm never runs" in project.cli("pull", code=2).stderr
    assert not (project.folder / "marker").exists()


@pytest.fixture
def own_cache(project):
    """The folder of its conversions. With the source in it, neither pip nor the hub is needed."""
    source = llama_source()
    (project.folder / "cache").mkdir()
    (project.folder / "cache" / source.name).symlink_to(source)
    project.env |= {"BATCHLLM_CACHE": str(project.folder / "cache")}
    project.env |= {"PIP_NO_INDEX": "1", "HF_HUB_OFFLINE": "1"}
    return project.folder / "cache/converted"


def test_a_failure_gives_the_converters_last_line_and_leaves_only_a_log(project, small, own_cache):
    edit(small / "config.json", architectures=["NoSuchModel"])
    message = project.cli(code=2).stderr
    (log,) = own_cache.iterdir()
    assert f": Model NoSuchModel is not supported. The log is {log}." in message


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_converter_ends_with_the_run(project, small, own_cache, number):
    process = project.start()

    def converters():
        children = psutil.Process(process.pid).children()
        return [child for child in children if "--outfile" in child.cmdline()]

    (converter,) = wait_for(converters)
    os.killpg(process.pid, number)
    assert "Traceback" not in process.communicate()[1]
    wait_for(lambda: is_gone(converter), seconds=3)
    assert not list(own_cache.glob("[!.]*.gguf"))
    if number == signal.SIGINT:
        assert [path.suffix for path in own_cache.iterdir()] == [".log"]


def test_tasks_that_start_at_once_convert_once(project, small, own_cache):
    runs = [project.start("pull") for _ in range(2)]
    paths, notes = zip(*(run.communicate() for run in runs), strict=True)
    assert len(set(paths)) == 1 and Path(pulled(paths[0])).is_file()
    assert "".join(notes).count("Converting") == 1
