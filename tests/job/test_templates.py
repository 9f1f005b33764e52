from datetime import date, datetime

import pytest

from batchllm.errors import RowError
from batchllm.job.conditions import Condition
from batchllm.job.templates import Template


@pytest.mark.parametrize(
    "source",
    [
        "{{ a }}",
        "{{ a | upper }}",
        "{{ 'x' ~ a }}",
        "{{ row.a }}",
        "{{ b.c }}",
        "{{ d[0] }}",
        "{% for t in d %}{{ t | upper }}{% endfor %}",
        "{{ 'x' ~ b.get('c') }}",
        "{{ '%s' % a }}",
    ],
)
@pytest.mark.parametrize("missing", [None, float("nan")])
def test_nothing_renders_as_none(source, missing):
    with pytest.raises(RowError):
        Template(source).render({"a": missing, "b": {"c": missing}, "d": [missing]}, {})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ range }} {{ [n] | map('string') }}", '1-5 ["7"]'),
        ("{% for i in range(2) %}{{ i }}{% endfor %}", "01"),
        ("{a} {{ text }}", "{a} {{ n }} {n}"),
        ("{{ n }} {{ flag }} {{ items }}", '7 true ["é", null]'),
        ("{{ row['Q3. Why?'] }} {{ row.items | join('+') }}", "so é"),
        ("{% if note %}{{ note }}{% endif %}{{ note | default('-') }}", "-"),
    ],
)
def test_values_render_as_text(source, expected):
    row = {"text": "{{ n }} {n}", "n": 7, "flag": True, "items": ["é", None], "Q3. Why?": "so"}
    assert Template(source).render({**row, "note": None, "range": "1-5"}, {}) == expected


@pytest.mark.parametrize("source", ["{{ text.__class__.__mro__ }}", "{{ text.title }}"])
def test_templates_show_nothing_of_python(source):
    with pytest.raises(RowError):
        Template(source).render({"text": "a"}, {})


def test_the_rows_text_is_told_from_the_templates():
    template = Template(
        "<a>{# note #}<c>{{ x }}{% for t in ts %}<b>{{ t }}{% endfor %}"
        "{% filter upper %}{{ x }}{% endfilter %}"
    )
    text, spans = template.render_marked({"x": "<a>", "ts": ["1", "22"]}, {})
    assert [text[start:end] for start, end in spans] == ["<a>", "1", "22", "<A>"]


@pytest.mark.parametrize(
    ("source", "holding", "others"),
    [
        (
            "x",
            ["TRUE", "1", "yes", "text", True, 2],
            ["FALSE", " false", "0", "0.0", "No", "#N/A", 0],
        ),
        ("not x", ["FALSE", "0", "", None], ["TRUE"]),
        ("x and 1 or row['x']", ["1"], ["FALSE"]),
        ("x == 5", ["5", " 5.0", 5, 5.0], ["50", "five", "", None]),
        ("x | trim != 5", ["4", "five"], ["5"]),
        ("x == '5'", ["5", 5], [4]),
        ("x in [4, 5]", ["4", 5], ["3"]),
        ("x == true", ["TRUE", "1", "yes", True], ["FALSE", "maybe", ""]),
        ("x is false", ["FALSE", "0", False], ["TRUE", ""]),
        ("x == 'open'", ["open", "Open "], ["opened"]),
        ("x == 1234567890123456789", ["1234567890123456789"], ["1234567890123456788"]),
        ("3 < x <= 1200", ["10", "$1,200.00", 4], ["3", "(5)", "", "N/A"]),
        ("x > '9'", ["10"], ["8"]),
        ("x | float >= 0.15", ["15%", "1,200"], ["14%", "none"]),
        ("x * 2 + x == 9", ["3"], ["33", ""]),
        ("x >= '2024-02-01'", ["2024-03-01", date(2024, 2, 1)], ["2023-12-31", ""]),
        ("x is number and x > 3", ["4"], ["many"]),
        ("x != 'spam' and x not in ['a']", ["ham", "", None], ["Spam", "a"]),
        ("x", ["0.1"], ["0,00 €", "#DIV/0!", "$-"]),
        ("x | float > 100", ["250.00 kg", "CHF 250.00", "₹250"], ["$-", "-250"]),
        ("x == 1", ["TRUE"], ["FALSE"]),
        ("x is eq 5", ["5"], ["6"]),
        ("x in 'de,fr'", ["de"], [""]),
        ("x % 2 == 0", ["4"], ["9007199254740993"]),
        ("x <= '2024-02-01'", [datetime(2024, 2, 1, 9)], ["2024-02-02 00:00"]),
        ("absent == 1 or 'b' in x", ["abc"], ["c"]),
    ],
)
def test_a_condition_reads_cells_as_a_spreadsheet_does(source, holding, others):
    found = [value for value in holding + others if Condition(source).holds({"x": value}, {})]
    assert found == holding


@pytest.mark.parametrize(
    ("source", "cell"),
    [
        ("x > 3", "many"),
        ("x > 3", "4,5"),
        ("x == 4.5", "4,5"),
        ("x | float > 3", "4,5"),
        ("x > 3", "1.2 M"),
        ("x > '2024-03-01'", "3/1/2020"),
    ],
)
def test_a_cell_that_is_no_number_or_date_fails_with_the_fix(source, cell):
    with pytest.raises(RowError, match=r"replace|YYYY"):
        Condition(source).holds({"x": cell}, {})


@pytest.mark.parametrize("source", ["answer", "{{ answer }}", "answer | trim != ''"])
def test_conditions_are_false_for_blank_and_missing_values(source):
    rows = [{"answer": "yes"}, {"answer": " "}, {"answer": None}, {}]
    assert [Condition(source).holds(row, {}) for row in rows] == [True, False, False, False]
