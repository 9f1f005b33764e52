import datetime
import gzip
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlwt

from batchllm import InputError
from batchllm.inputs import text as text_module
from batchllm.inputs.finding import find_files
from batchllm.inputs.reading import read_batches
from batchllm.job.spec import Spec

ROWS = [
    {"id": "007", "text": 'Café, "au lait"\nplease'},
    {"id": "1e5", "text": "NA"},
    {"id": "null", "text": "01/02/2024"},
]
CSV = 'id,text\n007,"Café, ""au lait""\nplease"\n1e5,NA\nnull,01/02/2024\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def reading(name, content=None, wanted=("id", "text"), **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        spec = Spec.model_validate({"inputs": {"path": tmp_path / name, **options}})
        reading.notes, reading.malformed, rows = [], {}, []
        for batch in read_batches(find_files(spec), list(wanted), reading.notes.append):
            reading.malformed |= {batch.lines[at]: why for at, why in batch.malformed.items()}
            rows += [row for at, row in enumerate(batch.rows) if at not in batch.malformed]
        return rows

    return reading


VARIANTS = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "utf16.csv": CSV.encode("utf-16"),
    "semicolons.csv": CSV.replace(",", ";").replace("é;", "é,"),
    "hint.csv": "sep=|\n" + CSV.replace(",", "|").replace("é|", "é,"),
    "tabs.tsv": CSV.replace(",", "\t").replace("é\t", "é,"),
    "blank.csv": "\n" + CSV.replace("NA\n", "NA\n\n,\n") + "\n\n",
    "title.csv": "Survey export,\nMarch\n,\n" + CSV,
    "header.csv": CSV.replace("id,text", " ID , Text "),
    "spaced.csv": CSV.replace(",", ", ").replace("é,  ", "é, "),
    "no-end.csv": CSV.rstrip(),
    "joined.csv": CSV + "id,text\n",
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "clean.jsonl": JSONL,
    "windows.jsonl": ("\n" + JSONL).replace("\n", "\r\n").encode("utf-16"),
    "keys.jsonl": JSONL.replace('"text"', '"Text "', 2),
    "no-end.jsonl": JSONL.rstrip(),
    "packed.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
}


@pytest.mark.parametrize("chunk", [7, 1 << 18])
@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, monkeypatch, name, chunk):
    monkeypatch.setattr(text_module, "_CHUNK", chunk)
    assert read(name, VARIANTS[name]) == ROWS
    assert not read.malformed and not read.notes


def test_parquet_keeps_its_types(read, tmp_path):
    rows = [{"id": 1, "text": "a", "day": datetime.date(2020, 1, 2), "tags": ["x"]}]
    pq.write_table(
        pa.Table.from_pylist(rows).rename_columns({"text": "TEXT"}), tmp_path / "t.parquet"
    )
    assert read("t.parquet") == rows


def test_workbooks(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes about this export"])
    sheet = book.create_sheet("Data")
    for cells in (["Survey"], [], ["ID", "text"], [7, datetime.date(2024, 2, 1)], [], ["007", 1.5]):
        sheet.append(cells)
    book.save(tmp_path / "b.xlsx")
    assert read("b.xlsx") == [{"id": "7", "text": "2024-02-01"}, {"id": "007", "text": "1.5"}]
    book.copy_worksheet(sheet)
    book.save(tmp_path / "b.xlsx")
    with pytest.raises(InputError, match="sheet: 'Data'"):
        read("b.xlsx")
    assert len(read("b.xlsx", sheet="Data Copy")) == 2


@pytest.mark.parametrize(
    ("code", "value", "expected"),
    [
        ("00000", 2134, "02134"),
        ("0%", 0.15, "15%"),
        ("0.0%", 0.1555, "15.6%"),
        ("0.00", 2.675, "2.68"),
        ("0.00", -0.001, "0.00"),
        ("#.##", 0.5, ".5"),
        ("#,##0", -1234567, "-1,234,567"),
        ('0.0,, "M"', 1234567, "1.2 M"),
        ("000-00-0000", 12345678, "012-34-5678"),
        ('"$"#,##0.00', 1234.5, "$1,234.50"),
        ("[$€-407] #,##0.00", 3, "€ 3.00"),
        ("#,##0.00;[Red](#,##0.00)", -5, "(5.00)"),
        ('_($* #,##0_);_($* (#,##0);_($* "-"??_);_(@_)', 1200, "$1,200"),
        ("[<=9999999]###-####;(###) ###-####", 5551234567, "(555) 123-4567"),
        (r'General\ "kg"', 2.5, "2.5 kg"),
        ("0.00E+00", 12345, "12345"),
        (";;;", 7, "7"),
        ("0.00;@", -5, "-5.00"),
    ],
)
@pytest.mark.parametrize("kind", ["xlsx", "xls"])
def test_a_number_reads_as_its_format_shows_it(read, tmp_path, kind, code, value, expected):
    if kind == "xlsx":
        book = openpyxl.Workbook()
        book.active["B2"], book.active["B3"] = "text", value
        book.active["B3"].number_format = code
    else:
        sheet = (book := xlwt.Workbook()).add_sheet("Data")
        sheet.write(1, 1, "text")
        sheet.write(2, 1, value, xlwt.easyxf(num_format_str=code))
    book.save(tmp_path / f"b.{kind}")
    assert read(f"b.{kind}") == [{"text": expected}]


def test_an_open_document_sheet_reads_as_it_is_shown(read, tmp_path):
    names = ("office", "table", "text")
    spaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in names)
    cell = '<table:table-cell office:value-type="{}" {}><text:p>{}</text:p></table:table-cell>'
    rows = [
        [cell.format("string", "", "id"), cell.format("string", "", "text")],
        [
            cell.format("float", 'office:value="7"', "007"),
            cell.format("percentage", 'office:value="0.15"', "15%"),
        ],
    ]
    table = "".join(f"<table:table-row>{''.join(cells)}</table:table-row>" for cells in rows)
    with zipfile.ZipFile(tmp_path / "b.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="Data">{table}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    assert read("b.ods") == [{"id": "007", "text": "15%"}]


@pytest.mark.parametrize(
    ("lines", "texts"),
    [
        ([r'1,"a \"smart\" lamp"', r"2,C:\dir"], ['a "smart" lamp', r"C:\dir"]),
        ([r'1,"5\""', r'2,"a\\b, \"c\", d"'], ['5"', r'a\b, "c", d']),
        ([r'1,"5 inch\", wide"'], ['5 inch", wide']),
        ([r'1,"say \"hi', r'there\""', "2,x"], ['say "hi\nthere"', "x"]),
        ([r'1,"C:\"', r'2,"{""a"": ""\""""}"'], ["C:\\", r'{"a": "\""}']),
    ],
)
def test_quotes_escaped_with_a_backslash_and_backslashes_that_escape_nothing(read, lines, texts):
    assert [row["text"] for row in read("t.csv", "\n".join(["id,text", *lines, ""]))] == texts


def test_text(read):
    assert read("p.txt", "one\r\n\r\n two\u2028half") == [
        {"prompt": "one"},
        {"prompt": " two\u2028half"},
    ]


def test_text_that_is_not_utf8_names_its_line_and_the_key(read):
    with pytest.raises(InputError, match=r"t\.csv:2: .*encoding: cp1252"):
        read("t.csv", CSV.encode("cp1252"))
    assert read("t.csv", encoding="cp1252") == ROWS
    with pytest.raises(InputError, match="encoding"):
        read("t.csv", "id,text\n1,a\n".encode("utf-16-le"))


def test_cells_hold_line_breaks_at_any_size(read):
    rows = read(
        "big.csv", "id,text\n" + "1,plain\n" * 100_000 + '2,"' + "long\n" * 100_000 + '"\n3,c\n'
    )
    assert (len(rows), rows[-2]["text"], rows[-1]["id"]) == (100_002, "long\n" * 100_000, "3")


def test_a_one_column_csv_keeps_its_bare_commas(read):
    lines = ["Hello, world", "a, b; c", "plain", '"Great" service, thanks']
    rows = read("one.csv", "\n".join(["text", *lines, '"quoted, too"']), wanted=["text"])
    assert [row["text"] for row in rows] == [*lines, "quoted, too"]


def test_a_malformed_line_costs_only_itself(read):
    rows = read("t.csv", 'id,text\n1,a\n2,b,c\n3,"never closed\n4,d\n5,"e"\n')
    assert ([row["id"] for row in rows], list(read.malformed)) == (["1", "4", "5"], [3, 4])
    deep = '{"a": ' * 40 + "1" + "}" * 40
    lines = ['{"id": 1}', "{oops", "[1]", deep, "[" * 100_000, '{"id": "\\ud83d"}', '{"id": 2}', ""]
    assert read("t.jsonl", "\n".join(lines)) == [{"id": 1}, {"id": 2}]
    assert list(read.malformed) == [2, 3, 4, 5, 6]


def test_a_row_past_the_size_limit_fails_alone(read):
    huge = json.dumps({"id": "x" * (text_module.MAX_ROW_CHARACTERS + 1)})
    assert read("t.jsonl", f'{huge}\n{{"id": 2}}\n') == [{"id": 2}]
    assert "limit" in read.malformed[1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", b'{"id": "1", "text": "a"}\n{"id": "2", "te'),
        ("t.jsonl", '{"id": "1", "text": "a"}\n{"text": "é'.encode()[:-1]),
        ("t.csv", b'id,text\n1,a\n2,"half'),
        ("t.csv", b"id,text\n1,a\n2"),
    ],
)
def test_a_last_line_still_being_written_waits(read, name, content):
    assert read(name, content) == [{"id": "1", "text": "a"}]
    assert not read.malformed and "waits for the next run" in read.notes[0]


@pytest.mark.parametrize(
    ("name", "content", "hint"),
    [
        (
            "t.json",
            '[{"id": 1},\n{"id": oops}, {"id": 3}, {"id": 4}]',
            r"t\.json:2: not valid JSON",
        ),
        ("t.csv", "id,text,text\n1,a,b\n", "two columns are called 'text'"),
        ("t.csv.gz", gzip.compress(CSV.encode())[:-12], "Cannot read"),
        ("t.parquet", "not parquet", "Cannot read"),
        ("t.xlsx", "not a workbook", "not a readable workbook"),
        ("t.json", '[{"id": "1", "text": "a"},\n{"id": "2", "te', "ends inside its JSON array"),
        ("t.dat", "?", "format: csv"),
        ("absent*.csv", None, "No input file matches"),
    ],
    ids=range(8),
)
def test_an_unusable_file_names_the_cause(read, name, content, hint):
    with pytest.raises(InputError, match=hint):
        read(name, content)


def test_the_blank_header_of_a_pandas_index_is_no_title(read):
    assert read("t.csv", ",text\n0,a\n1,b\n", wanted=[])[0] == {"column_1": "0", "text": "a"}
