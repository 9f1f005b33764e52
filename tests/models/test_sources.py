import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from project import ROOT, prompts
from tiny_models import projector, random_model

import batchllm
from batchllm.models import cache, widened
from batchllm.models.hub import HubSource, gguf_files


def test_a_split_model_is_found_from_any_part(project):
    random_model(project.folder / "m.gguf", split=True)
    parts = sorted(project.folder.glob("m-*.gguf"))
    project.write(prompts(2)).run()
    expected = project.column("output")
    project.set(models=parts[1]).run()
    assert (project.column("output"), project.column("model")) == (expected, ["m", "m"])
    parts[2].unlink()
    with pytest.raises(batchllm.ModelError, match="needs all its parts"):
        project.run()


@pytest.mark.parametrize(("keep", "hint"), [(0, "not a GGUF file"), (50_000, "file is complete")])
def test_a_damaged_model_is_exit_2(project, tiny, keep, hint):
    (project.folder / "m.gguf").write_bytes(tiny.read_bytes()[:keep])
    assert hint in project.set(models="m.gguf").write(prompts(1)).cli(code=2).stderr


def test_a_digest_is_read_once_and_follows_the_content(tmp_path, monkeypatch):
    path = tmp_path / "weights"
    path.write_bytes(b"one")
    first, before = cache.content_digest(path, print), path.stat()
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert cache.content_digest(path, print) == first
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"two")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.content_digest(path, print) == hashlib.sha256(b"two").hexdigest()


def test_widened_copies_give_way_least_recently_used_first(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHLLM_CACHE", str(tmp_path))
    monkeypatch.setenv("BATCHLLM_WIDENED_GIB", str(250 / 2**30))
    for age, digest in enumerate("abac"):
        path = widened.widened_copy(
            digest, "F16", 100, lambda target: target.write_bytes(bytes(100))
        )
        os.utime(path, (age, age))
    assert [bool(widened.formats_at_hand(digest)) for digest in "abc"] == [True, False, True]


class Hub(BaseHTTPRequestHandler):
    """The two routes of the model hub that batchllm uses."""

    def do_GET(self):
        self.server.requests += 1
        words = self.path.partition("?")[0].strip("/").split("/")
        if words[0] == "api":
            commit = words[5] if len(words) > 5 else self.server.head
            names = [{"rfilename": name} for name in self.server.commits[commit]]
            body = json.dumps({"id": "acme/tiny", "sha": commit, "siblings": names}).encode()
        else:
            commit = words[3]
            body = self.server.commits[commit]["/".join(words[4:])].read_bytes()
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(project, tiny):
    random_model(project.folder / "m.gguf", seed=1, split=True)
    parts = {f"Q8_0/tiny-Q8_0{p.name[1:]}": p for p in project.folder.glob("m-*.gguf")}
    other = random_model(project.folder / "other.gguf", seed=2)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        first = {"tiny-Q4_K_M.gguf": tiny, "mmproj-Q8_0.gguf": other, **parts}
        sidecars = [f"{kind}-tiny-Q8_0.gguf" for kind in ("mtp", "eagle3", "dflash", "dspark")]
        first |= dict.fromkeys([*sidecars, "mtp-tiny-Q2_K.gguf", "tiny.imatrix.gguf"], other)
        first |= {
            "tiny-F16.gguf": random_model(project.folder / "long.gguf", context=2048),
            "mmproj-F16.gguf": projector(project.folder / "p.gguf"),
        }
        server.commits = {"a" * 40: first, "b" * 40: {"tiny-Q4_K_M.gguf": other}}
        server.head, server.requests = "a" * 40, 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        project.env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(project.folder / "hub"),
            "HF_HUB_ETAG_TIMEOUT": "1500000000",  # as some mirrors advise
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "BATCHLLM_CACHE": str(project.folder / "cache"),
        }
        yield server
        server.shutdown()


def test_hub_files_by_name_and_by_quantization_and_then_offline(project, hub):
    sources = ["hf:acme/tiny", "hf:acme/tiny:q8_0", f"hf:acme/tiny/tiny-Q4_K_M.gguf@{'b' * 40}"]
    paths = project.set(models=sources).cli("pull").stdout.splitlines()
    assert [(Path(path).name, "b" * 40 in path) for path in paths] == [
        ("tiny-Q4_K_M.gguf", False),
        ("tiny-Q8_0-00001-of-00003.gguf", False),
        ("tiny-Q4_K_M.gguf", True),
    ]
    hub.requests = 0
    project.set(output="elsewhere").write(prompts(1)).cli()
    assert hub.requests == 0
    assert "tiny-Q4_K_M.gguf" in project.set(models="hf:acme/tiny:Q2_K").cli(code=2).stderr


@pytest.mark.parametrize("mmproj", ["hf:acme/tiny:F16", None])
@pytest.mark.slow
def test_mmproj_picks_the_projector(project, hub, mmproj):
    project.set(models={"source": "hf:acme/tiny:F16", "mmproj": mmproj}, images="image")
    project.write([{"prompt": "?", "image": str(ROOT / "examples/images/red.png")}]).cli()
    fetched = {path.name for path in (project.folder / "hub").rglob("*.gguf")}
    assert fetched == {"tiny-F16.gguf", "mmproj-F16.gguf"}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["m-Q8_0.gguf", "imatrix.gguf", "MTP/mtp-m-Q8_0.gguf"], "m-Q8_0.gguf"),
        (["m-Q8_0.gguf", "m-dflash-Q8_0.gguf"], "m-Q8_0.gguf"),
        (["m-imatrix-Q8_0.gguf", "imatrix.gguf"], "m-imatrix-Q8_0.gguf"),
    ],
)
def test_a_repositorys_only_model_is_found_among_its_sidecars(names, expected):
    assert gguf_files(HubSource.parse("hf:a/b"), names) == [expected]


def test_a_job_keeps_its_revision_when_the_repository_moves_on(project, hub):
    project.set(models="hf:acme/tiny").write(prompts(2)).cli()
    hub.head = "b" * 40
    shutil.rmtree(project.folder / "hub")
    assert "a" * 40 in project.cli("pull").stdout
    assert "Nothing to compute" in project.cli().stderr
    assert "b" * 40 in project.set(output="fresh").cli("pull").stdout


def test_offline_another_cached_quantization_does_not_stand_in(project, hub):
    project.set(models=f"hf:acme/tiny:Q8_0@{'a' * 40}").write(prompts(1)).cli("pull")
    project.env["HF_HUB_OFFLINE"] = "1"
    project.set(models=f"hf:acme/tiny@{'a' * 40}", output="fresh")
    assert "batchllm pull" in project.cli(code=2).stderr


def test_no_network_and_no_cache_says_to_pull(project):
    project.env["HF_HUB_OFFLINE"] = "1"
    assert (
        "batchllm pull" in project.set(models="hf:acme/absent").write(prompts(1)).cli(code=2).stderr
    )
