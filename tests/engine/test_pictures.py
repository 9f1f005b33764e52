import hashlib
import io

import numpy as np
import pytest
from in_process import answer_all, engine_for, request
from PIL import ExifTags, Image
from tiny_models import projector, random_model

import batchllm
from batchllm import records
from batchllm.engine import pictures
from batchllm.errors import RowError


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def seen(image, kind, **options):
    return np.asarray(pictures.decode(saved(image, kind, **options), "it"), int)


@pytest.fixture
def flag():
    """Wide, and red on the left."""
    image = Image.new("RGB", (64, 32), "white")
    image.paste("red", (0, 0, 32, 32))
    return image


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF"])
def test_every_format_gives_the_same_picture(flag, kind):
    assert np.abs(seen(flag, kind) - np.asarray(flag)).mean() < 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_taken_sideways_arrives_upright(flag, kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = flag.transpose(Image.Transpose.ROTATE_90)
    assert np.abs(seen(sideways, kind, exif=exif) - np.asarray(flag)).mean() < 4


def test_a_mistyped_exif_tag_costs_no_photo(flag):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = 6, "abc"
    unit_as_text = exif.tobytes().replace(b"\x01\x0f\x00\x02", b"\x01\x28\x00\x02")
    assert unit_as_text != exif.tobytes()
    assert seen(flag, "JPEG", exif=unit_as_text).shape == (64, 32, 3)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_text_on_a_transparent_background_stays_visible(mode, ink, paper):
    image = Image.new("RGBA", (8, 8), (ink, ink, ink, 0))
    image.putpixel((1, 1), (ink, ink, ink, 255))
    pixels = seen(image.convert(mode), "PNG")
    assert (pixels[1, 1, 0], pixels[0, 0, 0]) == (ink, paper)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("white", [4095, 65535])
def test_a_deep_scan_keeps_its_greys(kind, white):
    scan = Image.fromarray(np.array([[0, white // 3, white]], np.uint16))
    assert seen(scan, kind)[0, :, 0].tolist() == [0, 85, 255]


def test_what_cannot_be_shown_whole_fails_its_row(flag, monkeypatch):
    for data in (saved(flag, "JPEG")[:-40], saved(flag, "EPS"), b""):
        with pytest.raises(RowError, match="not a whole"):
            pictures.decode(data, "it")
    with pytest.raises(RowError, match="2 pages"):
        seen(flag, "TIFF", save_all=True, append_images=[flag])
    monkeypatch.setattr(pictures, "MAX_PIXELS", 1000)
    with pytest.raises(RowError, match="limit"):
        seen(flag, "PNG")


def test_a_large_image_goes_into_one_batch_although_the_sample_missed_it(project):
    files = (
        random_model(project.folder / "m.gguf", context=2048),
        projector(project.folder / "p.gguf"),
    )
    noise = np.random.default_rng(0).integers(256, size=(400, 400, 3), dtype=np.uint8)
    Image.fromarray(noise).save(large := project.folder / "large.png")
    Image.fromarray(noise[:40, :40]).save(project.folder / "small.png")
    project.set(models={"source": files[0], "mmproj": files[1]}, images="image", logprobs=0)
    project.write([{"prompt": "?", "image": "small.png"}])
    batch_tokens = batchllm.plan(project.job)["models"][0]["workers"][0]["batch_tokens"]

    image = records.Image(str(large), hashlib.sha256(large.read_bytes()).hexdigest())
    asked = request("?")._replace(extras=records.Extras(images=(image,)))

    def answer(batch):
        settings = records.Settings(max_tokens=2, logprobs=0)
        engine = engine_for(records.ModelFiles(*map(str, files)), settings, batch=batch)
        return answer_all(engine, [asked])[0]

    planned, roomy = ([t["logprob"] for t in answer(n).logprobs] for n in (batch_tokens, 2048))
    assert planned and np.allclose(planned, roomy, rtol=2e-3)  # rounding depends on the batch
    assert "in one batch" in answer(512).error
