"""`each`: a row as several requests."""

import gguf
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from semantic_text_splitter import TextSplitter
from tiny_models import random_model

import batchllm
from batchllm.job.chunks import chunks

SENTENCES = [f"Sentence {n} of the book says little." for n in range(24)]
BOOK = "\n\n".join(" ".join(SENTENCES[n : n + 2]) for n in range(0, 24, 2))
PEOPLE = {
    "type": "object",
    "properties": {
        "people": {"type": "array", "items": {"enum": ["ann", "bo"]}, "minItems": 2, "maxItems": 2}
    },
}
PEOPLE |= {"required": ["people"]}


def alone(project, texts):
    """Each text's answer as a row of its own."""
    job = {"models": project.spec["models"], "max_tokens": 6, "output": project.folder / "alone"}
    project.write([{"prompt": text} for text in texts], "alone.jsonl")
    job |= {"inputs": project.folder / "alone.jsonl", "resources": {"kv_type": "f32"}}
    batchllm.run(job, progress=False)
    return batchllm.results(job)["output"].to_pylist()


@given(st.text("ab .\n?é😀", max_size=300), st.integers(1, 40), st.integers(0, 39))
def test_chunks_keep_their_size_and_lose_no_text(text, size, overlap):
    plain, overlapping = chunks(text, size), chunks(text, size, overlap % size)
    assert "".join("".join(plain).split()) == "".join(text.split())
    assert all(0 < len(chunk) <= size and chunk in text for chunk in plain + overlapping)
    assert len("".join("".join(overlapping).split())) >= len("".join(text.split()))


def test_chunks_end_with_paragraphs_or_else_sentences():
    assert "".join(chunks(BOOK, 160)) == BOOK
    assert [chunk.strip() for chunk in chunks(BOOK, 100)] == BOOK.split("\n\n")
    assert [chunk.strip() for chunk in chunks(BOOK, 50)] == SENTENCES


def test_a_long_text_is_cut_as_the_library_cuts_it_whole():
    text = (BOOK + " é😀 " + "x" * 500) * 5
    for size, overlap in ((100, 0), (160, 50)):
        whole = TextSplitter(size, overlap=overlap, trim=False).chunks(text)
        assert chunks(text, size, overlap) == [chunk for chunk in whole if chunk.strip()]


def test_a_job_without_steps_has_a_row_for_each_item(project):
    rows = [{"id": 0, "text": BOOK}, {"id": 1, "text": ""}, {"id": 2}, {"id": 3, "text": "Short."}]
    project.set(each="text | chunks(100)", prompt="Note: {{ item }}", resources={"kv_type": "f32"})
    project.write(rows).run()
    pieces = [*chunks(BOOK, 100), None, "Short."]
    assert project.column("item") == pieces and project.column("id") == [0] * 12 + [2, 3]
    assert project.column("item_index") == [*range(12), None, 0]
    assert project.column("text") == [BOOK] * 12 + [None, "Short."]
    assert project.column("output")[:12] == alone(project, [f"Note: {p}" for p in pieces[:12]])
    assert "rows.jsonl:3: no value for 'text'" in project.column("error")[12]
    status = batchllm.status(project.job)
    assert (status.total, status.done, status.failed) == (14, 13, 1)
    assert "rows.jsonl:1, item 11" in project.cli("try").stdout
    project.cli("report", project.folder / "report.html")


def test_a_long_document_is_stored_once_however_many_chunks_it_has(project):
    text = " ".join(f"{n * 2654435761 % 2**32:x}" for n in range(2500))
    project.set(each="text | chunks(100)", max_tokens=1).write([{"text": text}]).run()
    assert len(project.rows()) > 200 and batchllm.results(project.job).nbytes < 10 * len(text)
    written = pq.read_metadata(project.output / "results.parquet").row_group(0).column(0)
    assert written.total_uncompressed_size < 2 * len(text)


def test_appending_to_a_document_computes_only_the_chunks_that_changed(project):
    project.set(each="text | chunks(160)").write([{"text": BOOK}])
    assert project.run().rows == 6
    assert project.write([{"text": f"{BOOK}\n\n{SENTENCES[0] * 3}"}]).run().rows == 2


def test_items_fail_alone_and_resume_one_by_one(project):
    words = ["one", "x" * 900, "three", None]
    project.set(each="words", when="item != 'three'").write([{"words": words}])
    assert (project.run().failed, project.logged()) == (1, 3)
    assert project.column("finish_reason") == ["length", "error", "skipped", "skipped"]
    assert "chunks(" in project.column("error")[1]
    assert project.write([{"words": ["one", "two"]}]).run().rows == 1


@pytest.mark.slow
def test_a_book_is_folded_in_stages(project):
    steps = [
        {"name": "notes", "each": "text | chunks(100)", "prompt": "Note: {{ item }}"},
        {"name": "parts", "each": "notes | batch(5)", "prompt": "{{ item | join(' ') }}"},
        {"name": "summary", "prompt": "Sum: {{ parts | join(' ') }}"},
    ]
    rows = [{"text": BOOK}, {"text": ""}, {"text": None}]
    project.set(steps=steps, resources={"kv_type": "f32"}).write(rows).run()
    book, empty, missing = project.rows()
    notes = alone(project, [f"Note: {chunk}" for chunk in chunks(BOOK, 100)])
    parts = alone(project, [" ".join(notes[n : n + 5]) for n in (0, 5, 10)])
    assert (book["notes"], book["parts"]) == (notes, parts)
    assert [book["summary"]] == alone(project, [f"Sum: {' '.join(parts)}"])
    assert (book["notes_output_tokens"], book["notes_finish_reason"]) == (12 * 6, "length")
    assert (empty["notes"], empty["parts"], empty["notes_error"]) == ([], [], None)
    assert missing["notes"] is None and "'notes'" in missing["parts_error"]

    project.cli("export", out := project.folder / "notes.parquet", "--explode", "notes")
    exploded = pq.read_table(out).to_pylist()
    assert [(row["item"], row["notes"]) for row in exploded[:12]] == list(
        zip(chunks(BOOK, 100), notes, strict=True)
    )
    assert [row["parts"] for row in exploded] == [parts] * 12 + [None]
    assert "These have: notes, parts" in project.cli("export", out, "--explode", "x", code=2).stderr
    assert "notes_user" in project.cli("try").stdout
    project.cli("report", project.folder / "report.html")


def test_a_step_that_reads_a_list_with_a_failed_item_fails(project):
    steps = [
        {"name": "notes", "each": "words", "choices": ["yes", "no"], "scores": True},
        {"name": "summary", "prompt": "{{ notes }}"},
    ]
    project.set(steps=steps).write([{"words": ["a", "x" * 900]}, {"words": ["b"]}]).run()
    bad, good = project.rows()
    assert bad["notes"][0] and bad["notes"][1] is None and bad["notes_error"].startswith("item 1: ")
    assert "'notes'" in bad["summary_error"] and good["summary"]
    assert good["notes_scores"][0][good["notes"][0]] == good["notes_confidence"][0]


def test_a_json_answer_fans_out_and_equal_items_get_samples_of_their_own(project):
    steps = [
        {"name": "facts", "prompt": "{{ text }}", "json_schema": PEOPLE, "max_tokens": 60},
        {
            "name": "letters",
            "each": "facts.people * 2",
            "prompt": "To {{ item }}",
            "temperature": 5,
        },
    ]
    project.set(steps=steps, samples=2).write([{"text": "a"}] * 2).run()
    letters = [letter for row in project.column("letters") for letter in row]
    assert len(set(letters)) == len(letters) == 2 * 2 * 4


def test_chunks_are_embedded_by_two_models_side_by_side(project):
    models = [
        random_model(project.folder / f"{n}.gguf", pooling=gguf.PoolingType.MEAN, seed=len(n))
        for n in ("a", "bb")
    ]
    project.set(models=models, task="embed", each="text | chunks(100)", keep=[])
    project.write([{"text": BOOK}]).run()
    project.cli("export", out := project.folder / "wide.parquet", "--wide")
    wide = pq.read_table(out)
    assert wide["item"].to_pylist() == chunks(BOOK, 100)
    assert wide["bb"].to_pylist() == project.column("embedding")[12:]


def test_a_list_in_a_csv_cell_and_one_of_objects(project):
    (project.folder / "a.csv").write_text('people\n"[{""name"": ""Ann""}]"\nAnn\n')
    project.set(inputs="a.csv", each="people", prompt="{{ item.name }} {{ item_index }}").run()
    assert project.column("item") == [{"name": "Ann"}, None]
    assert "must give a list" in project.column("error")[1]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"each": "text | chunks(10, overlap=10)"}, "a smaller overlap"),
        ({"each": "txt | chunks(10)"}, "Did you mean 'text'"),
        ({"each": "text |"}, "not valid Jinja"),
        ({"prompt": "{{ item }}"}, "'item' is not a column"),
        ({"each": "text", "steps": [{"name": "a"}]}, "sets this in a step"),
        ({"steps": [{"name": "item", "each": "text"}]}, "is taken"),
    ],
)
def test_mistakes_are_named(project, keys, said):
    with pytest.raises(batchllm.SpecError, match=said):
        project.set(**keys).write([{"text": "a"}]).run()


def test_an_item_of_a_column_that_is_not_kept_reaches_no_error(project):
    step = {"name": "a", "each": "text.split()", "prompt": "{{ {'k': 1}[item] }}"}
    project.set(steps=[step], keep=[]).write([{"text": "SECRET word"}]).run()
    assert project.column("a_error") == ["item 0: rows.jsonl:1: no value for '<item>'"]


def test_items_that_are_lazy_or_hold_half_a_character(project):
    project.set(each="lists | map('select')", prompt="{{ item | join }}", check="output != item")
    project.write([{"lists": [["a", ""], ["c"]]}]).run()
    assert project.column("item") == [["a"], ["c"]]
    project.set(each="lists").write([{"lists": r'["ok", "cut \ud83d"]'}]).run()
    assert project.column("item") == ["ok", "cut ?"]
