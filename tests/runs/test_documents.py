"""Folders of documents: what becomes a row, what fails alone, and what is read only once."""

import gzip
import os
import shutil

import PIL.Image
import psutil
import pyarrow as pa
import pytest
from documents import canvas, docx, pdf, pptx, scanned_pdf
from tiny_models import projector

import batchllm
from batchllm.inputs.documents import rows as document_rows
from batchllm.inputs.documents.limits import Limits
from batchllm.inputs.documents.pool import Pool
from batchllm.inputs.finding import find_files
from batchllm.job.loading import load_job
from batchllm.runner.preview import try_job
from batchllm.runner.stopping import Stopper
from batchllm.workers.progress import Observer

MIXED = {
    "a.pdf": pdf(["First page", "", "Third page"]),
    "b.docx": docx(["A letter"]),
    "c.pptx": pptx(["A slide"]),
    "d.HTML": b"<script>no()</script><p>A &amp; page</p>",
    "deep/e.eml": b"Subject: Rent\n\nIt is due.\n",
    "f.md": b"# A note",
    "g.txt": "Two\r\nlines".encode("utf-16"),
    "h.html.gz": gzip.compress(b"<p>Packed</p>"),
}
# In the extracting processes, a file's content says how its library fails.
FAULTS = """
import os, time
from batchllm.inputs.documents import formats
real = formats.extract
def extract(data, *others):
    while data == b"spin": pass
    if data == b"sleep": time.sleep(60)
    if data == b"crash": os.abort()
    if data == b"grow": bytearray(1 << 30)
    text, pages = real(data, *others)
    return text + os.environ.get("NEWER_LIBRARY", ""), pages
formats.extract = extract
"""


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.fixture
def archive(project, monkeypatch):
    """`extracted` lists the files that went to a library."""
    project.set(inputs="docs", prompt="{{ text }}", max_tokens=2)
    project.inject(FAULTS)
    monkeypatch.setenv("PYTHONPATH", project.env["PYTHONPATH"], prepend=os.pathsep)
    project.extracted, real = [], Pool.extract

    def extract(pool, **request):
        project.extracted.append(os.path.basename(request["path"]))
        return real(pool, **request)

    monkeypatch.setattr(Pool, "extract", extract)
    return project


def test_each_file_is_a_row_and_a_bad_one_fails_alone(archive, monkeypatch):
    limits = Limits(file_bytes=1 << 20, memory=512 << 20, cpu_seconds=2, seconds=60, characters=99)
    monkeypatch.setattr(document_rows, "LIMITS", limits)
    bad = {
        "scan.pdf": (scanned_pdf([PIL.Image.new("RGB", (40, 40))]), "images: pages"),
        "locked.pdf": (pdf(["SECRET"], password="key"), "encrypted"),
        "cut.docx": (MIXED["b.docx"][:900], "broken"),
        "empty.txt": (b"", "empty"),
        "empty.pdf": (b"", "empty"),
        "blank.html": (b"<p> </p>", "no text"),
        "latin.txt": (b"caf\xe9.", "encoding"),
        "old.doc": (b"\xd0\xcf", "Save it as PDF"),
        "photo.jpg": (b"\xff\xd8", "images: path"),
        "large.pdf": (bytes(2 << 20), "limit of 1 MiB"),
        "long.html": (b"word " * 30, "text is larger"),
        "spin.pdf": (b"spin", "2 seconds"),
        "crash.pdf": (b"crash", "crashes"),
        "grow.pdf": (b"grow", "512 MiB of memory"),
    }
    litter = dict.fromkeys([".hidden", "~$b.docx", "Thumbs.db", "__MACOSX/a.pdf"], b"x")
    save(archive.folder / "docs", MIXED | litter | {n: content for n, (content, _) in bad.items()})
    assert archive.run().failures == {
        "scanned PDF": 1,
        "empty document": 3,
        "unreadable document": 10,
    }
    rows = {row["path"]: row for row in archive.rows()}
    for name, (_, cause) in bad.items():
        assert cause in rows[name]["error"] and name in rows[name]["error"]
        assert not rows.pop(name)["output"]
    assert not any(row["error"] for row in rows.values())
    assert rows["a.pdf"]["pages"] == ["First page", "", "Third page"]
    texts = ["First page\n\nThird page", "A letter", "A slide", "A & page", "It is due."]
    texts += ["# A note", "Two\nlines", "Packed"]
    assert list(rows) == list(MIXED)
    assert all(row["text"].endswith(text) for row, text in zip(rows.values(), texts, strict=True))
    assert not [
        child for child in psutil.Process().children() if "documents" in str(child.cmdline())
    ]


def test_a_library_that_waits_is_ended_too(archive):
    (path := archive.folder / "a.pdf").write_bytes(b"sleep")
    pool = Pool(Limits(seconds=0.1))
    answer = pool.extract(path=str(path), suffix=".pdf", encoding="utf-8", compression=None)
    assert "longer than the limit" in answer["problem"]


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_text_is_extracted_once_and_outlasts_its_library(archive, monkeypatch, accumulate):
    docs = archive.folder / "docs"
    save(docs, {"a.html": b"<p>SECRET one</p>", "b.html": b"<p>SECRET two</p>", "c.pdf": b"crash"})
    archive.set(keep="path", accumulate=accumulate).run()
    stored = [path.read_bytes() for path in archive.state.glob("documents/*/*")]
    assert len(stored) == 3 and not any(b"SECRET" in content for content in stored)

    monkeypatch.setenv("NEWER_LIBRARY", " with other words")
    shutil.rmtree(archive.state / "staged")
    save(docs, {"d.html": b"<p>three</p>"})
    (docs / "a.html").touch()
    archive.extracted.clear()
    assert archive.run().answered == 1 and archive.extracted == ["d.html"]
    assert sorted(archive.column("path")) == ["a.html", "b.html", "c.pdf", "d.html"]

    archive.extracted.clear()
    archive.run(retry_failed=True)
    assert archive.extracted == ["c.pdf"]


def test_an_inbox_opens_only_its_new_documents(archive, monkeypatch):
    save(archive.folder / "docs", {"a.txt": b"one", "b.txt": b"two", "c.txt": b""})
    archive.set(accumulate=True).run()
    read, real = [], document_rows.read_whole
    monkeypatch.setattr(document_rows, "read_whole", lambda f: read.append(f.name) or real(f))
    save(archive.folder / "docs", {"b.txt": b"edited", "d.txt": b"three"})
    archive.run()
    assert read == ["docs/b.txt", "docs/c.txt", "docs/d.txt"]
    assert archive.column("text") == ["one", "two", "edited", "three", ""]
    shutil.rmtree(archive.state / "rows")
    assert batchllm.status(archive.job).total == 4


def test_try_extracts_only_a_sample(archive):
    save(archive.folder / "docs", {f"{n}.html": b"<p>%d" % n for n in range(400)})
    trial = try_job(load_job(archive.set(accumulate=True).job), 2, Stopper(), Observer())
    assert (len(trial.rows), trial.total_rows) == (2, 400) and len(archive.extracted) < 120


def test_each_page_is_an_item_and_a_blank_one_is_skipped(archive):
    save(archive.folder / "docs", {"a.pdf": MIXED["a.pdf"]})
    archive.set(each="pages", prompt="Sum up: {{ item }}").run()
    assert archive.column("item") == ["First page", "", "Third page"]
    assert [reason == "skipped" for reason in archive.column("finish_reason")] == [0, 1, 0]
    # Or the results would grow with the square of a document's length.
    assert archive.column("pages") == [["First page", "", "Third page"], None, None]
    assert pa.types.is_dictionary(archive.table()["text"].type)


def test_kept_scans_outlast_their_files_and_come_once(archive, tiny, s3):
    def scan(colour):
        return gzip.compress(scanned_pdf([PIL.Image.new("RGB", (40, 40), colour)]))

    (typed := canvas(pagesize=(40, 20))).drawString(1, 5, "Typed")
    save(archive.folder / "docs", {"a.pdf": typed.getpdfdata()})
    s3.put("in/scan.pdf.gz", scan("red"))
    model = {"source": tiny, "mmproj": projector(archive.folder / "p.gguf")}
    archive.set(models=model, inputs=["docs", "s3://corpus/in"], accumulate=True, logprobs=0)
    archive.run(limit=0)
    archive.set(each="pages", images="pages", prompt="Read it.").run(limit=0)
    (archive.folder / "docs/a.pdf").rename(archive.folder / "a.pdf")
    s3.put("in/scan.pdf.gz", scan("blue"))
    assert archive.run().answered == 3
    assert archive.column("path") == ["a.pdf", "scan.pdf.gz", "scan.pdf.gz"]
    assert len(set(map(str, archive.column("logprobs")))) == 3

    (archive.folder / "a.pdf").rename(archive.folder / "docs/a.pdf")
    archive.set(each=None, images=None, inputs="docs", prompt="{{ text }}")
    assert batchllm.status(archive.job).total == 3


@pytest.mark.parametrize(
    ("inputs", "prompt", "formats"),
    [
        ("docs/*.pdf", "{{ pages }}", ["documents"]),
        ("docs/*", "{{ path }}", ["documents"] * 3),
        ("docs/*.txt", "{{ text }}", ["documents"]),
        ("docs/*.txt", "{{ text | default('') }}", ["documents"]),
        ("docs/*.txt", "{{ prompt }}", ["text"]),
        ("data/*", None, ["jsonl"]),
    ],
)
def test_a_glob_of_documents_needs_no_format(project, inputs, prompt, formats):
    save(project.folder / "docs", {"a.pdf": b"", "b.txt": b"line", "c.rst": b""})
    save(project.folder / "data", {"README.md": b"", "a.jsonl": b'{"prompt": "a"}\n'})
    job = load_job(project.set(inputs=inputs, prompt=prompt).job)
    assert [file.format for file in find_files(job.spec)] == formats
