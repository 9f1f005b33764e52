"""Workbooks are read back by two libraries, neither of which wrote them."""

import csv
import gc
import json
import os
import stat
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pytest
from project import wait_for
from python_calamine import CalamineWorkbook
from tiny_models import random_model

import batchllm
from batchllm.output import workbook
from batchllm.output.fields import with_field_columns


def written(folder, columns):
    table = pa.table(columns)
    batches = map(pa.table, table.to_batches(2))
    flat = with_field_columns(table.schema, batches, keep_objects=False)
    workbook.write_workbook(folder / "out.xlsx", *flat, folder)
    return folder / "out.xlsx"


def columns_in(path, sheet="results"):
    book = CalamineWorkbook.from_path(path)
    header, *rows = book.get_sheet_by_name(sheet, load_merged_cells=False).to_python()
    assert len({name.lower() for name in header}) == len(header)
    return {name: [row[at] for row in rows] for at, name in enumerate(header)}


def test_text_stays_text(tmp_path):
    texts = ["=1+1", "{=A1}", "+1", "@A1", "007", "1e5", "TRUE", "2020-01-02", "#N/A", "'a"]
    texts += ["https://example.com/a", "mailto:a@example.com", "<r><t>a</t></r>", "&amp; ]]>"]
    texts += [" a ", "\n", "a\r\nb\tc", "\x00\x1b\x7f\x85\uffff", "日本語 😀"]
    texts += ["_x000D_", "_x0041_x0042_", "_x0041\r", "_x005F_", "_x0041"]
    path = written(tmp_path, {"=name": texts})
    assert columns_in(path) == {"=name": texts}
    cells = openpyxl.load_workbook(path).active["A"]
    assert {(c.data_type, c.number_format, c.hyperlink) for c in cells} == {("s", "@", None)}


def test_a_value_is_a_number_or_date_only_where_excel_keeps_it(tmp_path):
    noon, day = datetime(2020, 1, 2, 12, 0, 1, 5000), date(2020, 1, 2)
    same = {
        "count": [-3, 10**15 - 1],
        "share": [0.25, -1e300],
        "yes": [True, False],
        "day": [day, date(1900, 3, 1)],
        "moment": [noon, noon],
    }
    changed = {
        "id": ([7, 2**53 + 1], ["7", "9007199254740993"]),
        "not_finite": ([float("nan"), float("-inf")], ["nan", "-inf"]),
        "extreme": ([1.7976931348623157e308, 5e-324], ["1.7976931348623157e+308", "5e-324"]),
        "single": (pa.array([0.1, None], pa.float32()), [0.1, ""]),
        "price": ([Decimal("1.50"), Decimal("0.10")], [1.5, 0.1]),
        "fine": ([Decimal("0.1234567890123456"), None], ["0.1234567890123456", ""]),
        "old": ([day, date(1850, 1, 2)], ["2020-01-02", "1850-01-02"]),
        "zoned": ([noon.replace(tzinfo=UTC), None], ["2020-01-02T12:00:01.005000+00:00", ""]),
        "micro": ([noon.replace(microsecond=1), None], ["2020-01-02T12:00:01.000001", ""]),
        "nano": (pa.array([1, None], pa.timestamp("ns")), ["1970-01-01 00:00:00.000000001", ""]),
        "clock": ([time(1, 2), None], ["01:02:00", ""]),
        "lasted": ([timedelta(hours=25), None], ["1 day, 1:00:00", ""]),
        "bytes": ([b"\xff\x00", b""], ["/wA=", ""]),
        "list": ([[{"on": day}], []], ['[{"on": "2020-01-02"}]', "[]"]),
        "repeated": (pa.array(["01", "01"]).dictionary_encode(), ["01", "01"]),
    }
    path = written(tmp_path, same | {name: given for name, (given, _) in changed.items()})
    assert columns_in(path) == same | {name: shown for name, (_, shown) in changed.items()}
    header, first, _ = openpyxl.load_workbook(path).active
    cells = {name.value: cell for name, cell in zip(header, first, strict=True)}
    assert [cells[name].number_format for name in ("count", "price", "id")] == ["0", "0.00", "@"]
    assert (cells["yes"].data_type, cells["moment"].value) == ("b", noon)


def test_fields_take_no_other_columns_name(tmp_path):
    objects = [{"b": {"c": 1}, "b.c": 2, "d": 3, "D": 4}, None]
    assert columns_in(written(tmp_path, {"a": objects, "a.d": [5, 6]})) == {
        "a.b.c": [1, ""],
        "a.b.c_2": [2, ""],
        "a.d_2": [3, ""],
        "a.D_3": [4, ""],
        "a.d": [5, 6],
    }


def test_a_long_text_goes_on_in_further_columns(tmp_path, caplog):
    texts = ["short", "a" * 32_767, "😀" * 16_384, "ab \n" * 20_000]
    vectors = [[n / 7 for n in range(2048)], None, None, None]
    given = {"text": texts, "text (part 2)": list("abcd"), "fits": [texts[1]] * 4, "v": vectors}
    found = columns_in(written(tmp_path, given))
    names = ["text", "text (part 2)_2", "text (part 3)"]
    assert list(found) == [*names, "text (part 2)", "fits", "v", "v (part 2)"]
    rows = list(zip(*map(found.get, names), strict=True))
    assert list(map("".join, rows)) == texts
    assert max(len(cell.encode("utf-16-le")) for row in rows for cell in row) == 2 * 32_767
    assert json.loads(found["v"][0] + found["v (part 2)"][0]) == vectors[0]
    assert "'text' go on in 'text (part 2)_2' to 'text (part 3)'" in caplog.text


@pytest.mark.parametrize(("rows", "sizes"), [(0, [0]), (3, [3]), (7, [3, 3, 1])])
def test_rows_go_on_in_further_sheets(tmp_path, monkeypatch, caplog, rows, sizes):
    monkeypatch.setattr(workbook, "ROWS_A_SHEET", 3)
    path = written(tmp_path, {"n": pa.array(range(rows), pa.int64())})
    sheets = openpyxl.load_workbook(path).worksheets
    found = [columns_in(path, sheet.title)["n"] for sheet in sheets]
    assert list(map(len, found)) == sizes
    assert [n for numbers in found for n in numbers] == list(range(rows))
    assert [(s.freeze_panes, s.auto_filter.ref.split(":")[-1]) for s in sheets] == [
        ("A2", f"A{size + 1}") for size in sizes
    ]
    assert ("'results 2'" in caplog.text) == (len(sizes) > 1)


def test_what_no_sheet_can_hold_is_refused(tmp_path, monkeypatch):
    too_wide = pa.schema((f"c{n}", pa.int8()) for n in range(16_385))
    unread = map(pytest.fail, ["the rows were read"])
    with pytest.raises(batchllm.UnusableError, match=r"16,385 columns.*`keep`"):
        workbook.write_workbook(tmp_path / "out.xlsx", too_wide, unread, tmp_path)
    with pytest.raises(batchllm.UnusableError, match="too long for a cell"):
        written(tmp_path, {"n" * 32_768: [1]})
    monkeypatch.setattr(workbook, "MAX_COLUMNS", 2)
    with pytest.raises(batchllm.UnusableError, match="3 columns"):
        written(tmp_path, {"text": ["a" * 70_000]})
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_full_disk_is_one_plain_error(tmp_path):
    (tmp_path / "out.xlsx").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        written(tmp_path, {"n": [1]})
    gc.collect()


def test_a_jobs_json_fields_become_columns(project, tiny):
    def closed(**fields):
        return {"properties": fields, "required": list(fields), "type": "object"}

    schema = closed(ok={"type": "boolean"}, at=closed(zip={"enum": ["007", "010"]}))
    models = [tiny, random_model(project.folder / "other.gguf", seed=1)]
    project.set(models=models, json_schema=schema, max_tokens=80)
    project.write([{"id": "001", "prompt": "a long text " * 20}, {"id": "002"}]).run()
    answers = project.column("parsed")[:2]
    zips = [answer["at"]["zip"] for answer in answers]

    path = project.folder / "out.xlsx"
    assert project.cli("export", path).stderr == ""
    found = columns_in(path)
    assert found["id"] == ["001", "001", "002", "002"] and "parsed" not in found
    assert found["parsed.ok"] == [answer["ok"] for answer in answers] + ["", ""]
    assert found["parsed.at.zip"] == [*zips, "", ""] and all(found["error"][2:])
    sheet = openpyxl.load_workbook(path).active
    widths = [sheet.column_dimensions[letter].width for letter in "AB"]
    assert widths == pytest.approx([11, 60], abs=1) and sheet["B2"].alignment.wrap_text

    batchllm.export(project.job, path, wide=True)
    found = columns_in(path)
    assert [found[f"{model}.at.zip"] for model in ("tiny", "other")] == [[z, ""] for z in zips]
    batchllm.export(project.job, table := project.folder / "wide.csv", wide=True)
    first, _ = csv.DictReader(table.read_text("utf-8-sig").splitlines())
    assert [json.loads(first[model]) for model in ("tiny", "other")] == answers
    assert list(first)[-4:] == ["tiny.ok", "tiny.at.zip", "other.ok", "other.at.zip"]
    assert [first["tiny.at.zip"], first["other.at.zip"]] == zips

    before = path.read_bytes()
    (scratch := project.folder / "tmp").mkdir()
    project.inject(
        "import time, xlsxwriter\n"
        "xlsxwriter.Workbook.close = lambda b: [(b.tmpdir / 'waits').touch(), time.sleep(99)]"
    )
    search = [project.env["PYTHONPATH"], *filter(None, [os.environ.get("PYTHONPATH")])]
    project.env |= {"TMPDIR": str(scratch), "PYTHONPATH": os.pathsep.join(search)}
    process = project.start("export", path)
    wait_for(lambda: list(scratch.glob("*/waits")))
    assert [stat.S_IMODE(entry.stat().st_mode) for entry in scratch.iterdir()] == [0o700]
    process.terminate()
    assert process.wait(30) == 75
    assert not [*scratch.iterdir(), *project.folder.glob(".out.*")] and path.read_bytes() == before
