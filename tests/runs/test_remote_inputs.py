"""Inputs behind URLs, on real servers on loopback."""

import gzip
import io
import json
import threading
from base64 import b64encode
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import ClassVar

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from documents import pdf
from project import prompts
from s3_server import KEY_ID, SECRET

import batchllm
from batchllm import InputError
from batchllm.errors import InputChangedError
from batchllm.inputs import remote, remote_objects
from batchllm.inputs.finding import find_files
from batchllm.inputs.reading import read_batches
from batchllm.job.spec import Spec


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=20)
    return file.getvalue()


def listed(*inputs):
    return find_files(Spec.model_validate({"inputs": list(inputs)}))


def read(*inputs):
    return [row for batch in read_batches(listed(*inputs), []) for row in batch.rows]


def all_bytes(folder):
    tables = [pq.read_table(path).to_pylist() for path in folder.rglob("*.parquet")]
    return (
        b"".join(p.read_bytes() for p in folder.rglob("*") if p.is_file()) + repr(tables).encode()
    )


@pytest.fixture(autouse=True)
def short_waits(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "_WAITS", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    remote_objects._block.cache_clear()


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(remote_objects, "BLOCK_BYTES", 1000)


def test_folders_and_globs_match_as_on_a_disk(s3, tmp_path):
    names = ["a.jsonl", "b [1].jsonl", "lang=de/c.jsonl", "lang=de/x/d.jsonl", "lang=fr/e.jsonl"]
    for name in [*names, "_SUCCESS", ".hidden/f.jsonl", "lang=de/.g.jsonl", "README.md"]:
        s3.put(f"set/{name}", content := lines([{"name": name}]))
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).write_bytes(content)
    s3.put("set/empty/", b"")
    s3.put("set-2/h.jsonl", lines([{"name": "beside"}]))
    for pattern in ("", "/", "/*.jsonl", "/**/*.jsonl", "/lang=*/?.jsonl", "/**", "/b [1].jsonl"):
        assert read(f"s3://corpus/set{pattern}") == read(f"{tmp_path}/set{pattern}"), pattern
    assert listed("s3://corpus/set")[0].name == "s3://corpus/set/a.jsonl"
    assert any("continuation-token" in query for *_, query in s3.requests)


def test_objects_are_streamed_through_dropped_connections(s3, small_blocks):
    rows = prompts(60)
    contents = {"jsonl": lines(rows), "jsonl.gz": gzip.compress(lines(rows), 0)}
    for suffix, content in (contents | {"parquet": parquet(rows)}).items():
        s3.put(f"rows.{suffix}", content)
    faults = iter(["drop", None, None, 503, None, "drop"])
    s3.fault = lambda method, *_: next(faults, None) if method == "GET" else None
    assert read("s3://corpus/rows.*") == rows * 3

    remote_objects._block.cache_clear()
    with listed("s3://corpus/rows.jsonl")[0].open() as stream:
        s3.fetched()
        assert stream.read(10) and s3.fetched() == ["rows.jsonl"]
        s3.put("rows.jsonl", lines(rows).upper())
        with pytest.raises(InputChangedError):
            stream.read()


def test_only_what_is_new_or_a_shard_s_own_is_fetched(project, s3):
    for number in range(4):
        s3.put(f"in/{number}.jsonl", lines(prompts(2, 2 * number)))
    project.set(inputs="s3://corpus/in/*.jsonl", max_tokens=1)
    for shard, own in ((1, ["in/1.jsonl", "in/3.jsonl"]), (0, ["in/0.jsonl", "in/2.jsonl"])):
        project.run(shard=(shard, 2))
        assert s3.fetched() == own
        remote_objects._block.cache_clear()
    s3.put("in/4.jsonl", lines(prompts(1, 8)))
    assert project.run().answered == 1
    assert batchllm.status(project.job).done == len(batchllm.results(project.job)) == 9
    assert s3.fetched() == ["in/4.jsonl"]
    assert project.column("id") == list(range(9))

    for fault in (403, 500, "drop"):
        s3.fault = lambda *request, fault=fault: fault if "continuation" in request[2] else None
        with pytest.raises(InputError, match="Cannot list s3://corpus/in"):
            project.run()
    assert len(project.rows()) == 9 and not project.previous()
    assert not any(word.encode() in all_bytes(project.output) for word in (KEY_ID, SECRET))


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_document_is_fetched_once(project, s3, accumulate):
    s3.put("docs/a.pdf", pdf(["One"]))
    s3.put("docs/b.txt", b"Two")
    project.set(inputs="s3://corpus/docs", prompt="{{ text }}", accumulate=accumulate).run(limit=0)
    assert s3.fetched() == ["docs/a.pdf", "docs/b.txt"]
    remote_objects._block.cache_clear()
    s3.put("docs/c.html", b"<p>Three")
    project.set(prompt="Again: {{ text }}").run()
    assert s3.fetched() == ["docs/c.html"]
    assert [(row["path"], row["text"]) for row in project.rows()] == [
        ("a.pdf", "One"), ("b.txt", "Two"), ("c.html", "Three"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("inputs", "accumulate", "message"),
    [
        ("s3://corpus/none/*.csv", False, "No input file matches s3://corpus/none/"),
        ("s3://typo/inbox", True, "s3://typo: it is not there"),
        (f"s3://{KEY_ID}:{SECRET}@corpus/a.csv", False, "AWS_ACCESS_KEY_ID"),
        ("ftp://me:SECRET@127.0.0.1/a.csv", False, "ftp://127.0.0.1/a.csv: a URL starts with"),
    ],
)
def test_a_wrong_url_is_named(project, s3, inputs, accumulate, message):
    with pytest.raises(InputError, match=message) as caught:
        project.set(inputs=inputs, accumulate=accumulate).run()
    assert "SECRET" not in str(caught.value).upper().replace("AWS_SECRET", "")


class Site(SimpleHTTPRequestHandler):
    """Python's own server, which sends only whole files, behind a login."""

    def send_head(self):
        is_signed = "signature=SECRET%2F1" in self.path
        login = self.headers["Authorization"] == f"Basic {b64encode(b'me:SECRET').decode()}"
        self.server.requests.append((self.command, self.path))
        if status := self.server.faults.get(self.path) or (not (is_signed or login) and 403):
            return self.send_error(status)
        return super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    def serving(handler):
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
        server.requests, server.faults, server.host = [], {}, f"127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None  # a client may hang up
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield serving


def test_a_web_server_s_folders_and_a_partial_listing(serve, tmp_path, small_blocks):
    (tmp_path / "set/deep é").mkdir(parents=True)
    (tmp_path / "set/a b.jsonl").write_bytes(lines(prompts(60)))
    (tmp_path / "set/deep é/c.parquet").write_bytes(parquet(prompts(60, 60)))
    site = serve(partial(Site, directory=tmp_path))
    url = f"http://me:SECRET@{site.host}/set"
    assert read(url) == read(f"{url}/*.jsonl", f"{url}/**/*.parquet") == prompts(120)
    assert listed(f"{url}/a b.jsonl")[0].name == f"http://{site.host}/set/a b.jsonl"
    for status in (404, 503):
        site.faults["/set/deep%20%C3%A9/"] = status
        with pytest.raises(InputError, match=f"Cannot list http://{site.host}/set/deep"):
            listed(f"{url}/")


def test_links_as_pages_write_them_and_a_format_that_only_the_server_tells(serve, tmp_path):
    names = ["R&D.jsonl", "bare.jsonl", "it's.jsonl", "root.jsonl"]
    for name in names:
        (tmp_path / name).write_bytes(lines([{"name": name}]))
    (tmp_path / "index.html").write_text(
        """<a href="R&amp;D.jsonl"><a href=bare.jsonl><a href="./it's.jsonl"><a href="/root.jsonl">
        <a href="?C=N"><a href="../"><a href="mailto:a"><a href="//127.0.0.1:1/other.jsonl">"""
    )
    (tmp_path / "2401.00001").write_bytes(pdf(["A paper"]))
    handler = type("Typed", (Site,), {"extensions_map": {".00001": "application/pdf"}})
    url = f"http://me:SECRET@{serve(partial(handler, directory=tmp_path)).host}"
    assert read(f"{url}/") == [{"name": name} for name in names]
    assert list(read(f"{url}/2401.00001")[0]) == ["path", "text", "pages"]


def test_a_signed_url_reaches_no_file_or_message(project, serve, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("site")).joinpath("a.jsonl").write_bytes(lines(prompts(2)))
    site = serve(partial(Site, directory=folder))
    url = f"http://{site.host}/a.jsonl?signature=SECRET%2F1"
    said = project.set(inputs=[url, f"{url}&b"], accumulate=True).cli().stderr
    names = [f"http://{site.host}/a.jsonl{number}" for number in ("", "", "#2", "#2")]
    assert project.column("source_file") == names
    with pytest.raises(InputError, match=r"status 403\. Check the credentials") as caught:
        project.set(inputs=url.replace("%2F1", "2")).run()
    said += project.cli("cron", "--schedule", "@daily", "--set", f"inputs={url}", code=2).stderr
    assert b"SECRET" not in all_bytes(project.output) + f"{said}{caught.value}".encode()


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's API as its client needs for a data set of two files."""

    FILES: ClassVar = {
        "data/a.parquet": parquet(prompts(30)),
        "data/b.parquet": parquet(prompts(5, 30)),
    }

    def do_GET(self):
        path = self.path.partition("?")[0].replace("%2F", "/")
        self.server.requests.append(path)
        if self.headers["Authorization"] != "Bearer hf_SECRET":
            return self.send_error(401)
        if content := self.FILES.get(path.removeprefix("/datasets/lab/set/resolve/main/")):
            start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body = content[start : end + 1]
        elif "/tree/main/data" in path or "/paths-info/" in path:
            asked = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
            files = [{"type": "file", "path": n, "size": len(c)} for n, c in self.FILES.items()]
            files = [file for file in files if not asked or file["path"][5:] in asked]
            body = json.dumps([file | {"oid": file["path"]} for file in files]).encode()
        else:
            body = b'{"id": "lab/set"}'
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body)

    do_POST = do_GET
    log_message = Site.log_message


def test_a_data_set_on_the_hub(project, serve):
    hub = serve(Hub)
    project.env |= {"HF_ENDPOINT": f"http://{hub.host}", "HF_TOKEN": "hf_SECRET"}
    project.set(inputs="hf://datasets/lab/set/data/*.parquet", max_tokens=1).cli()
    assert project.column("id") == list(range(35))
    assert project.column("source_file")[-1] == "hf://datasets/lab/set/data/b.parquet"
    assert sum("/resolve/" in path for path in hub.requests) == 2
