"""`check` and `attempts`."""

import random
from string import ascii_lowercase

import pytest
from faults import IN_A_STEP
from project import prompts

import batchllm

QUOTE = {"type": "object", "properties": {"quote": {"enum": ["red", "blue", "green"]}}}
QUOTE |= {"required": ["quote"]}


@pytest.fixture
def checked(project):
    """About half of the tiny model's letters pass."""
    chance = random.Random(0)
    rows = [
        {"id": n, "prompt": "".join(chance.choices(ascii_lowercase, k=3)) * 9} for n in range(60)
    ]
    return project.set(regex="[a-z]{3}", raw=True, check="output < 'n'").write(rows)


def test_an_answer_that_fails_keeps_its_text_and_is_reported_once(checked):
    checked.set(check=None).run()
    before = checked.column("output")
    failing = sum(text >= "n" for text in before)
    assert f"{failing} x check" in checked.set(check="output < 'n'").cli(code=3).stderr
    assert checked.column("output") == before and not checked.history()[-1]["models"]
    assert [bool(error) for error in checked.column("error")] == [text >= "n" for text in before]
    assert batchllm.status(checked.job).failures[0]["count"] == failing > 0
    assert checked.cli("run", "-q").stderr == ""


def test_more_attempts_sample_only_what_failed_even_at_temperature_0(checked):
    first = checked.run()
    passed = {row["id"]: row["output"] for row in checked.rows() if not row["error"]}
    assert first.answered == len(passed) and first.rows == 60
    second = checked.set(attempts=4).run()
    rows = checked.rows()
    assert second.rows == first.failed and 0 <= second.failed < first.failed
    assert passed.items() <= {row["id"]: row["output"] for row in rows}.items()
    assert all(bool(row["error"]) == (row["output"] >= "n") for row in rows)
    assert checked.set(check="output < 'zzzz'").run().rows == 0  # the first answers pass this one
    assert checked.set(check="output < 'n'").run().rows == 0 and checked.rows() == rows


def test_attempts_resume_and_no_unchecked_answer_is_ever_shown(checked):
    whole = checked.set(attempts=3, output="whole", resources={"kv_type": "f32"}).run()
    expected = batchllm.results(checked.job)["output"]
    stop = "if os.path.exists('{}'): os.kill(os.getppid(), signal.SIGKILL)"
    checked.set(output="results").inject(IN_A_STEP.format(stop.format(checked.state / "answers")))
    checked.cli(code=-9)
    shown = batchllm.results(checked.job)["output"].to_pylist()
    assert checked.logged() == 60 and 0 < len(shown) < 60 and max(shown) < "n"
    resumed = checked.run()
    assert resumed.rows == 60 - len(shown) and resumed.failed == whole.failed
    assert checked.table()["output"] == expected


def test_a_check_reads_the_row_the_item_and_the_parsed_answer(project):
    steps = [
        {"name": "found", "each": "texts", "json_schema": QUOTE, "max_tokens": 30}
        | {"check": "parsed.quote in item and parsed.quote != taboo", "attempts": 12},
        {"name": "after", "prompt": "{{ found | map(attribute='quote') | join }}"},
    ]
    rows = [{"texts": [f"{n} red, blue", f"{n} blue, green"], "taboo": "red"} for n in range(6)]
    project.set(steps=steps, temperature=50).write(rows * 2).run()
    assert project.column("after_error") == [None] * 12
    assert {row[0]["quote"] for row in project.column("found")} == {"blue"}
    assert {row[1]["quote"] for row in project.column("found")} == {"blue", "green"}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"attempts": 2}, "needs a `check`"),
        ({"check": "parsed.x"}, "needs a `json_schema`"),
        ({"check": "parsed.qoute", "json_schema": QUOTE}, "Did you mean 'quote'"),
        ({"check": "id > 1"}, "use `when`"),
        ({"check": "output in txt"}, "'txt' is not a column"),
        ({"check": "output", "task": "embed"}, "cannot be combined"),
    ],
)
def test_mistakes_are_named(project, keys, said):
    with pytest.raises(batchllm.SpecError, match=said):
        project.set(**keys).write(prompts(1)).run()


def test_a_failed_row_keeps_its_scores_and_a_retry_only_reports_it(project):
    project.set(choices=["aa", "bb"], scores=True, check="output == 'x'").write(prompts(2)).run()
    before = project.rows()
    assert all(row["error"] and row["scores"][row["output"]] == row["confidence"] for row in before)
    assert project.run(retry_failed=True).failed == 2
    assert (project.rows(), project.previous()) == (before, [])
