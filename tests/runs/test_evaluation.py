"""`eval` and the report's `--gold`, held against scikit-learn and SciPy."""

import html
import json
import random
from collections import Counter
from datetime import datetime

import numpy as np
import pytest
from project import Project
from scipy import stats
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer
from tiny_models import random_model

import batchllm
from batchllm import UnusableError
from batchllm.cli.evaluation_view import evaluation_lines
from batchllm.job.loading import load_job
from batchllm.output.evaluation import cells, uncertainty
from batchllm.runner.reporting import write_report

CHOICES, TAGS = ["a", "b", "c", "1"], ["k", "m, n", "p"]
FACTS = {
    "type": "object",
    "properties": {
        "t": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
        "ok": {"type": "boolean"},
    },
    "required": ["t", "ok"],
    "$defs": {"tag": {"enum": TAGS}},
}
ROWS = 60


def as_typed(label, chance):
    if label == "1":
        return chance.choice(["1", "1.0", 1])
    return chance.choice([label, label.upper(), f" {label} ", f"{label}."])


@pytest.fixture(scope="module")
def coded(tmp_path_factory, tiny):
    """A finished job, and its rows' true labels. The gold columns hold them as people type."""
    project, chance = Project(tmp_path_factory.mktemp("coded"), tiny), random.Random(0)
    rows, truth = [], []
    for n in range(ROWS):
        label, tags = chance.choice(CHOICES), chance.sample(TAGS, chance.randrange(3))
        label = {5: None, 6: None, 7: "typo"}.get(n, label)
        truth.append({"label": label, "tags": tags, "ok": n % 3 == 0, "parts": ["a", "b"][: n % 3]})
        joined = [separator.join(tags) or "[]" for separator in ("; ", ",", "|")]
        row = {"id": n, "text": f"{chance.getrandbits(32):x}", "secret": "SECRET"}
        row["label"] = {5: " ", 6: "NA", 7: "typo"}.get(n) or as_typed(label, chance)
        row["tags"] = chance.choice([*joined, tags, json.dumps(tags), repr(tags)])
        row["ok"] = "TRUE" if truth[-1]["ok"] else "FALSE"
        row |= {"words": ["x", "y"][: n % 3], "parts": truth[-1]["parts"]}
        rows.append(row)
    del rows[3]["text"]  # it fails
    steps = [
        {"name": "plain", "prompt": "{{ text }}", "choices": CHOICES},
        {"name": "some", "prompt": "{{ text }}?", "choices": CHOICES, "when": "id % 4"},
        {"name": "facts", "prompt": "{{ text }}", "json_schema": FACTS, "max_tokens": 60},
        {"name": "each", "prompt": "{{ id }}{{ item }}", "choices": ["a", "b"], "each": "words"},
    ]
    other = random_model(project.folder / "other.gguf", seed=1)
    models = [{"source": tiny, "name": "one"}, {"source": other, "name": "two"}]
    project.set(models=models, steps=steps, keep=["id", "text"], max_failed=1, temperature=1.5)
    project.write(rows).run()
    return project, truth


def evaluated(project, *gold):
    found = batchllm.evaluate(project.job, gold)
    json.dumps(found, allow_nan=False)
    return found


def pairs_of(coded, model, step):
    """The gold label and the results of each row that is to be scored."""
    project, truth = coded
    rows = [row for row in project.rows() if row["model"] == model]
    return [
        (truth[row["id"]]["label"], row)
        for row in rows
        if truth[row["id"]]["label"] and row[f"{step}_finish_reason"] != "skipped"
    ]


@pytest.fixture(scope="module")
def by_label(coded):
    return json.loads(coded[0].cli("eval", "--gold", "Label", "--json").stdout)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
@pytest.mark.parametrize("step", ["plain", "some"])
@pytest.mark.parametrize("model", ["one", "two"])
def test_the_figures_are_scikit_learns(coded, by_label, model, step):
    (result,) = [r for r in by_label["results"] if (r["model"], r["step"]) == (model, step)]
    pairs = pairs_of(coded, model, step)
    gold, answers = [g for g, _ in pairs], [row[step] or "(failed)" for _, row in pairs]
    labels = [*CHOICES, "typo"]
    assert len(set(answers)) > 3
    assert result["accuracy"] == pytest.approx(metrics.accuracy_score(gold, answers))
    assert result["kappa"] == pytest.approx(metrics.cohen_kappa_score(gold, answers))
    f1 = metrics.f1_score(gold, answers, labels=labels, average="macro")
    assert result["macro_f1"] == pytest.approx(f1)
    expected = metrics.precision_recall_fscore_support(gold, answers, labels=labels)
    for name, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [each[name] or 0 for each in result["labels"]] == pytest.approx(values)
    matrix = metrics.confusion_matrix(gold, answers, labels=[*labels, "(failed)"])
    assert result["confusion"]["answers"] == [*labels, "(failed)"]
    assert result["confusion"]["counts"] == matrix[:-1].tolist()

    counts = [result[name] for name in ("total", "failed", "skipped", "unlabelled", "pending")]
    assert counts == [ROWS, 1, 15 if step == "some" else 0, 2, 0]
    assert result["unknown_gold_labels"] == [{"label": "typo", "count": 1}]
    assert "'typo' (1)" in result["notes"][0]
    rated = [(row[f"{step}_confidence"], row[step] == g) for g, row in pairs if row[step]]
    for line in result["confidence"]:
        above = [is_right for confidence, is_right in rated if confidence >= line["threshold"]]
        assert (line["count"], line["right"]) == (len(above), sum(above))
    wrong = sorted((confidence for confidence, is_right in rated if not is_right), reverse=True)
    assert [mistake["confidence"] for mistake in result["mistakes"]] == wrong[:20]


def test_models_and_steps_are_compared_on_the_rows_that_both_have(coded, by_label):
    assert "'facts'" in by_label["notes"][0] and "facts.t=label" in by_label["notes"][0]
    checked = 0
    for found in by_label["comparisons"]:
        sides = [(found[side]["model"], found[side]["step"]) for side in ("first", "second")]
        if all(step in ("plain", "some") for _, step in sides):
            first, second = (
                {row["id"]: row[step] == gold for gold, row in pairs_of(coded, model, step)}
                for model, step in sides
            )
            gaps = Counter(first[n] - second[n] for n in first.keys() & second.keys())
            assert found["rows"] == gaps.total()
            assert found["difference"] == pytest.approx((gaps[1] - gaps[-1]) / gaps.total())
            exact = stats.binomtest(gaps[1], gaps[1] + gaps[-1])
            assert found["p_value"] == pytest.approx(exact.pvalue)
            checked += 1
    assert checked == 4


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
def test_sets_booleans_and_items_are_scored_by_field(coded):
    project, truth = coded
    results = evaluated(project, "facts.t=tags", "facts.OK=ok", "each=parts", "each=tags")[
        "results"
    ]
    sets, booleans, items, misaligned = results[::2]
    rows = [row for row in project.rows() if row["model"] == "one"]
    facts = [row["facts"] or {"t": [], "ok": None} for row in rows]
    binary = MultiLabelBinarizer(classes=TAGS).fit_transform
    gold, answers = binary([t["tags"] for t in truth]), binary([f["t"] for f in facts])
    assert answers.any() and sets["unknown_gold"] == 0
    for average in ("macro", "micro"):
        expected = metrics.f1_score(gold, answers, average=average)
        assert sets[f"{average}_f1"] == pytest.approx(expected)
    kappas = list(map(metrics.cohen_kappa_score, gold.T, answers.T))
    assert sets["kappa"] == pytest.approx(np.mean(kappas))
    answered = [row["facts"] is not None for row in rows]
    assert sets["right"] == metrics.accuracy_score(
        gold[answered], answers[answered], normalize=False
    )
    assert np.sum(sets["confusion"]["counts"], 1)[:3].tolist() == gold.sum(0).tolist()
    assert booleans["right"] == sum(f["ok"] == t["ok"] for f, t in zip(facts, truth, strict=True))
    gold, answers = [p for t in truth for p in t["parts"]], [a for r in rows for a in r["each"]]
    assert (items["total"], items["input_rows"], items["pending"]) == (len(gold), 40, 0)
    assert items["kappa"] == pytest.approx(metrics.cohen_kappa_score(gold, answers))
    assert misaligned["misaligned"] and "more or fewer labels" in str(misaligned["notes"])


def test_the_terminal_and_the_report_say_the_same_and_leak_nothing(coded, by_label):
    project, _ = coded
    write_report(load_job(project.job), page := project.folder / "r.html", ["plain=label"], False)
    shown = [html.unescape(page.read_text()), "\n".join(evaluation_lines(by_label))]
    for text in shown:
        for result in by_label["results"][:2]:
            assert f"{result['accuracy']:.1%} ({result['right']} of {result['scored']})" in text
        assert "(failed)" in text and "exact McNemar" in " ".join(text.split())
        assert f"rows.jsonl:{by_label['results'][0]['mistakes'][0]['source_row']}" in text
    assert by_label["results"][0]["mistakes"][0]["inputs"]["text"] in shown[0]
    assert "SECRET" not in str([*shown, by_label])


@pytest.mark.parametrize(
    ("gold", "message"),
    [
        ("lable", "Did you mean 'label'"),
        ("plane=label", "Did you mean 'plain'"),
        ("facts.x=label", "It has: t, ok"),
        ("facts=label", "--gold 'facts.t=label'"),
        ("plain.x=label", "has no `json_schema`"),
    ],
)
def test_a_wrong_gold_option_names_the_fix(coded, gold, message):
    with pytest.raises(UnusableError, match=message):
        evaluated(coded[0], gold)


def test_one_label_everywhere_has_no_kappa_and_samples_are_not_more_rows(project, tiny):
    models = [{"source": tiny, "name": "one"}, {"source": tiny, "name": "two"}]
    project.set(models=models, regex="ok", samples=3)
    project.write([{"prompt": f"{n}", "gold": "OK", "blank": " "} for n in range(5)])
    with pytest.raises(UnusableError, match="No row is answered"):
        evaluated(project, "gold")
    project.run(limit=4)
    with pytest.raises(UnusableError, match="has a value in 'blank'"):
        evaluated(project, "gold", "blank")
    result = evaluated(project, "gold")["results"][0]
    assert (result["accuracy"], result["kappa"]) == (1, None)
    assert (result["scored"], result["input_rows"], result["pending"]) == (12, 4, 3)
    assert result["accuracy_interval"] == pytest.approx(stats.binomtest(4, 4).proportion_ci())
    write_report(load_job(project.job), page := project.folder / "r.html", [], False)
    assert "undefined: each model always gives one answer" in page.read_text()


def test_intervals_and_tests_resample_whole_rows():
    chance = np.random.default_rng(1)
    scored = chance.integers(1, 6, 150)
    first, second = (chance.binomial(scored, chance.beta(a, 0.5, 150)) for a in (1.0, 0.7))

    def interval(part):
        def ratio(part, whole, axis):
            return part.sum(axis) / whole.sum(axis)

        found = stats.bootstrap((part, scored), ratio, paired=True, method="percentile", rng=1)
        return pytest.approx(found.confidence_interval, abs=0.004)

    kinds = uncertainty.kinds_of(first, scored)
    assert uncertainty.accuracy_interval(kinds) == interval(first)
    assert uncertainty.accuracy_interval(kinds) == uncertainty.accuracy_interval(kinds)
    found = uncertainty.paired_test(uncertainty.kinds_of(first, scored, second, scored))
    assert found["difference_interval"] == interval(first - second)
    flips = stats.permutation_test((first - second,), np.sum, permutation_type="samples", rng=1)
    assert (found["test"], found["p_value"]) == (
        "permutation",
        pytest.approx(flips.pvalue, abs=0.02),
    )
    many = uncertainty.paired_test(Counter({(1, 1, 0, 1): 201_000, (0, 1, 1, 1): 200_000}))
    assert many["p_value"] == pytest.approx(stats.binomtest(201_000, 401_000).pvalue)
    assert uncertainty.holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


@pytest.mark.parametrize(
    ("cell", "choices", "meant"),
    [
        ("us", ["US", "us"], ["us"]),
        ("1.10", ["1.1", "1.10"], ["1.10"]),
        (10.0, ["1", "10"], ["10"]),
        (7, ["007", "070"], ["007"]),
        (True, ["Yes", "No"], ["Yes"]),
        ("no", [True, False], [False]),
        (datetime(2020, 2, 3), ["2020-02-03", "never"], ["2020-02-03"]),
        ("1,2", [1, 2, 12], []),
    ],
)
def test_a_cell_means_the_closest_choice(cell, choices, meant):
    assert cells.Choices((choice, choice) for choice in choices).meant_by(cell) == meant


def test_a_codebook_s_sets_and_a_row_s_own_choices(project):
    options = {"label": ["A", "B"], "text": ["Paris", "Rome"]}
    rows = [{"q": f"{n}?", "options": options, "key": ["A", "Rome"][n % 2]} for n in range(8)]
    rows = [row | {"tags": ["k", "k; p", "[]"][n % 3]} for n, row in enumerate(rows)]
    steps = [
        {"name": "own", "prompt": "{{ q }}", "choices_from": "options"},
        {"name": "set", "prompt": "{{ q }}", "choices": ["k", "p"], "multiple": True},
    ]
    project.set(steps=steps, max_tokens=30, temperature=1.5).write(rows).run()
    own, sets = evaluated(project, "own=key", "set=tags")["results"]
    assert own["accuracy"] == metrics.accuracy_score(["A", "B"] * 4, project.column("own"))
    binary = MultiLabelBinarizer(classes=["k", "p"]).fit_transform
    gold = binary(([["k"], ["k", "p"], []] * 3)[:8])
    f1 = metrics.f1_score(gold, binary(project.column("set")), average="macro")
    assert sets["macro_f1"] == pytest.approx(f1)


def test_a_spreadsheet_s_true_is_yes():
    two, three = (
        cells.Choices(zip(c, c, strict=True)) for c in (["Yes", "No"], ["yes", "no", "?"])
    )
    assert [two.meant_by(cell) for cell in ("TRUE", "0", "2")] == [["Yes"], ["No"], []]
    assert [three.meant_by(cell) for cell in ("FALSE", "1")] == [["no"], []]
