"""Images, with the real SmolVLM. `make test-convert` runs these."""

import hashlib
import math
import shutil

import gguf
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from documents import scanned_pdf
from ggml_graphs import WITH_PRODUCTS, needs_products
from in_process import answer_all, engine_for, request
from project import ROOT, Project

import batchllm
from batchllm.engine.llama.takeover import Takeover
from batchllm.models.sources import Resolver
from batchllm.planning.kernels import with_products
from batchllm.records import Extras, Image, ModelFiles, Settings

pytestmark = pytest.mark.convert
EXAMPLE = ROOT / "examples/images"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SOURCE = f"hf:{SMOLVLM}:Q8_0"


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    """The paths of the model and of the projector that a job with `images` gives it."""
    project = Project(tmp_path_factory.mktemp("smolvlm"), SOURCE)
    project.set(images="image").write([{"prompt": "?", "image": "red.png"}]).cli("pull")
    files = Resolver(print, quantize=None).files(SOURCE, None, None, images=True)
    return {"source": files.path, "mmproj": files.mmproj}


@pytest.fixture
def example(tmp_path, smolvlm):
    project = Project(
        shutil.copytree(EXAMPLE, tmp_path / "job", ignore=shutil.ignore_patterns("results"))
    )
    (project.folder / "job.yaml").rename(project.folder / "shipped.yaml")
    project.spec = {}
    return project.set(extends="shipped.yaml", models=SOURCE)


def test_questions_about_one_image_encode_it_once_and_a_changed_image_is_an_edit(example):
    example.run()
    red, blue, shape = example.rows()
    assert "red" in red["output"].lower() and "blue" in blue["output"].lower()
    assert max(red["cached_tokens"], shape["cached_tokens"]) > 0.8 * shape["prompt_tokens"] > 100
    assert example.history()[0]["models"][0]["mean_concurrency"] > 2
    assert example.run().rows == 0
    shutil.copy(example.folder / "red.png", example.folder / "blue.png")
    assert example.run().rows == 1
    assert "red" in example.column("output")[1].lower()


def test_the_answer_has_the_probabilities_that_transformers_gives(example):
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    question, image = "What colour is the circle?", PIL.Image.open(EXAMPLE / "red.png")
    models = {"source": f"hf:{SMOLVLM}", "mmproj": f"hf:{SMOLVLM}"}
    example.write([{"image": "red.png", "question": question}])
    example.set(models=models, inputs="rows.jsonl", max_tokens=1, logprobs=3).run()
    (row,) = example.rows()

    processor = AutoProcessor.from_pretrained(SMOLVLM)
    content = [{"type": "image"}, {"type": "text", "text": question}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    with torch.no_grad():
        expected = model(**inputs).logits[0, -1].softmax(-1).topk(3)
    top = row["logprobs"][0]["top"]
    assert [entry["token"] for entry in top[:2]] == list(
        map(processor.decode, expected.indices[:2])
    )
    found = [math.exp(entry["logprob"]) for entry in top]
    assert found == pytest.approx(expected.values.tolist(), abs=0.01)


def test_the_pages_of_a_scanned_pdf_are_seen_one_by_one(example):
    pages = [PIL.Image.open(EXAMPLE / name).convert("RGB") for name in ("red.png", "blue.png")]
    (example.folder / "scans").mkdir()
    (example.folder / "scans/scan.pdf").write_bytes(scanned_pdf(pages))
    example.set(inputs="scans", each="pages", images="pages", prompt="What colour is the shape?")
    example.run()
    answers = example.column("output")
    named = [[word for word in ("red", "blue") if word in answer.lower()] for answer in answers]
    assert named == [["red"], ["blue"]]


def test_image_bytes_and_broken_images(example):
    whole = (EXAMPLE / "blue.png").read_bytes()
    rows = {
        "image": [whole, whole[:150], b"not an image", None],
        "question": ["What colour is the square?"] * 4,
    }
    pq.write_table(pa.table(rows), example.folder / "rows.parquet")
    example.write([{"image": "absent.png", "question": "?"}]).set(
        inputs=["rows.parquet", "rows.jsonl"]
    )
    summary = example.run()
    assert (summary.answered, summary.failures) == (1, {"image": 4})
    assert "blue" in example.column("output")[0].lower()
    assert example.column("error")[1].startswith("the cell's content is not a whole")


def test_a_picture_on_a_transparent_background_and_other_formats(example):
    square = PIL.Image.new("RGBA", (256, 256))
    square.paste("blue", (64, 64, 192, 192))
    opaque = PIL.Image.new("RGB", (256, 256), "white")
    opaque.paste("blue", (64, 64, 192, 192))
    images = {"opaque.png": opaque, "square.webp": square, "square.tiff": square}
    for name, image in images.items():
        image.save(example.folder / name, lossless=True)
    example.write([{"image": name, "question": "What colour is the border?"} for name in images])
    example.set(inputs="rows.jsonl", choices=["Black", "Blue", "White"], scores=True).run()
    expected, *others = example.column("scores")
    assert others == [pytest.approx(expected, abs=0.03)] * 2
    assert expected["White"] > expected["Black"]


def test_the_plan_allows_for_the_projector(example, smolvlm):
    weights = batchllm.plan(example.job)["models"][0]["memory"][0]["weights"]
    tensors = (tensor for path in smolvlm.values() for tensor in gguf.GGUFReader(path).tensors)
    assert weights > sum(tensor.n_bytes for tensor in tensors)


@needs_products
def test_our_kernels_in_the_encoder_agree_with_ggmls(smolvlm, monkeypatch):
    path = EXAMPLE / "red.png"
    image = Image(str(path), hashlib.sha256(path.read_bytes()).hexdigest())
    asked = request("What colour is it?")._replace(extras=Extras(images=(image,)))
    files, settings = ModelFiles(*smolvlm.values()), Settings(max_tokens=3, logprobs=0)
    take, tokens = Takeover._take, set()

    def noting(self, node, kernel, *others):
        tokens.add((kernel == self._code.attend, node.ne[1] * node.ne[2] // 1024))
        take(self, node, kernel, *others)

    def logprobs(kernels):
        engine = engine_for(files, settings, batch=512, kv_type="f16", threads=2, kernels=kernels)
        return [entry["logprob"] for entry in answer_all(engine, [asked])[0].logprobs]

    monkeypatch.setattr(Takeover, "_take", noting)
    ours = logprobs(with_products(WITH_PRODUCTS[0], "Q8_0", embeds=False))
    assert ours == pytest.approx(logprobs(None), abs=0.1)
    assert {(True, 12), (False, 1)} <= tokens  # 1,024 patches, in 12 heads and in the products
