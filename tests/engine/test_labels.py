import random
from collections import Counter

import numpy as np
import pytest
from in_process import Reference, answer_all, engine_for, request
from tiny_models import PIECES, TOKEN, random_model, scripted_model

from batchllm.job.grammars import constraint_from
from batchllm.records import Sampling, Settings

PROMPTS = [f"row {n} " * (1 + n % 3) for n in range(12)]
BOTH_MODES = pytest.mark.parametrize("scores", [False, True])
NUMBERS = [str(number) for number in range(1, 11)]


def labelled(path, choices, prompts=PROMPTS, slots=8, **keys):
    settings = Settings(constraint=constraint_from("choices", choices), **keys)
    engine = engine_for(path, settings, slots)
    return engine, answer_all(engine, prompts)


def writing(tmp_path, text):
    return scripted_model(tmp_path / "m.gguf", [bytes([byte]) for byte in b"\n" + text.encode()])


def reference_scores(reference, prompt, choices):
    """For one byte a token, and choices that are no start of another but for a word."""
    before, totals = reference.chat_tokens(prompt), []
    enders = [token for token, piece in enumerate(PIECES) if piece[0] < 128]
    enders = [token for token in enders if not PIECES[token][:1].isalnum()]
    for choice in choices:
        tokens = list(choice.encode())
        rows = reference.logprobs(before + tokens)[len(before) - 1 :]
        totals.append(rows[np.arange(len(tokens)), tokens].sum())
        ending = np.logaddexp.reduce(rows[-1, enders])
        has_a_rival = any(other != choice and other.startswith(choice) for other in choices)
        totals[-1] += ending if has_a_rival else min(0, ending + np.log(2))
    return np.array(totals) - np.logaddexp.reduce(totals)


@pytest.mark.parametrize("architecture", ["llama", "mamba", "lfm2", "gemma3"])
@pytest.mark.parametrize("slots", [1, 8])
def test_scores_are_the_probabilities_of_the_labels_own_tokens(tmp_path, architecture, slots):
    path = random_model(tmp_path / "m.gguf", architecture)
    choices, reference = ["red", "re", "reed", "blue", "blot"], Reference(path)
    engine, answers = labelled(path, choices, slots=slots, scores=True)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        expected = reference_scores(reference, prompt, choices)
        assert np.log(answer.scores) == pytest.approx(expected, abs=0.02)
        assert (answer.output, answer.confidence) == (
            choices[expected.argmax()],
            max(answer.scores),
        )
    if slots > 1 or architecture == "llama":  # each prompt once, and a few tokens of each label
        fresh = sum(answer.prompt_tokens - answer.cached_tokens for answer in answers)
        assert engine.counters.computed_tokens <= fresh + 25 * len(answers)


@pytest.mark.parametrize("seed", range(8))
def test_the_default_picks_what_scores_picks_sooner_and_never_overstates(tiny, seed):
    chance = random.Random(seed)
    words = ("".join(chance.choices("mnop .", k=chance.randint(0, 3))) for _ in range(25))
    choices = sorted({chance.choice("mnopqrstuM") + word for word in words})
    quick_engine, quick = labelled(tiny, choices)
    full_engine, full = labelled(tiny, choices, scores=True)
    for ours, whole in zip(quick, full, strict=True):
        assert ours.output == whole.output and 0 < ours.confidence <= whole.confidence + 1e-3
        assert sum(whole.scores) == pytest.approx(1)
    assert quick_engine.counters.computed_tokens < full_engine.counters.computed_tokens


def test_a_clear_label_costs_only_its_own_tokens(tmp_path):
    engine, (answer,) = labelled(writing(tmp_path, "yes"), ["yes", "no", "maybe"], ["go"])
    assert answer.output == "yes" and answer.confidence > 0.99
    assert engine.counters.computed_tokens == answer.prompt_tokens + len("yes")


@BOTH_MODES
@pytest.mark.parametrize(
    ("text", "choices", "expected"),
    [
        ("1", NUMBERS, "1"),
        ("1.", NUMBERS, "1"),
        ("1 is", NUMBERS, "1"),
        ("10.", NUMBERS, "10"),
        ("1.", ["1", "1.5", "2"], "1"),
        ("1.5", ["1", "1.5", "2"], "1.5"),
        ("x", ["x", "xy z", "w"], "x"),
        ("xy z", ["x", "xy z", "w"], "xy z"),
        ("red win!", ["red", "red win", "w"], "red win"),
        ("red wax", ["red", "red win", "w"], "red"),
        ('a "río', ['a "río', "w"], 'a "río'),
    ],
)
def test_a_space_punctuation_or_the_end_ends_a_label(tmp_path, text, choices, expected, scores):
    (answer,) = labelled(writing(tmp_path, text), choices, ["go"], scores=scores)[1]
    assert answer.output == expected and answer.confidence > 0.95


@BOTH_MODES
@pytest.mark.parametrize("label", ["Theory", "T", "Th"])
def test_a_fragment_does_not_count_for_a_label(tmp_path, scores, label):
    """The model is as likely to write This as Q."""
    scripts = [b"\n", b"T", b"h", b"i", b"s"], [b"\n", b"Q"]
    path = scripted_model(tmp_path / "m.gguf", *scripts)
    (answer,) = labelled(path, [label, "Q"], ["go"], scores=scores)[1]
    assert answer.output == "Q" and answer.confidence > 0.45


@BOTH_MODES
def test_a_real_model_that_repeats_a_number(smol, scores):
    prompts = [f"Repeat this number, then explain it: {number}" for number in ("1", "10", "7")]
    answers = labelled(smol, NUMBERS, prompts, scores=scores)[1]
    assert [answer.output for answer in answers] == ["1", "10", "7"]


def test_sampled_labels_follow_their_scores(tiny):
    choices = ["m", "nv", "nw", "o", "pp"]
    scores = np.array(labelled(tiny, choices, ["go"], scores=True)[1][0].scores) ** (1 / 6)
    requests = [request("go", sample=n) for n in range(600)]
    drawn = Counter(a.output for a in labelled(tiny, choices, requests, sampling=Sampling(6))[1])
    assert [drawn[c] / 600 for c in choices] == pytest.approx(scores / scores.sum(), abs=0.06)
    assert len(drawn) > 2


def test_logprobs_are_those_of_the_chosen_label(tiny):
    reference = Reference(tiny)
    answers = labelled(tiny, ["mno", "mpq", "rst", "uvw"], logprobs=1)[1]
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        before, tokens = reference.chat_tokens(prompt), list(answer.output.encode())
        rows = reference.logprobs(before + tokens)[len(before) - 1 : -1]
        assert [TOKEN[entry["token"].encode()] for entry in answer.logprobs] == tokens
        expected = rows[np.arange(3), tokens]
        assert [entry["logprob"] for entry in answer.logprobs] == pytest.approx(expected, abs=0.01)


def test_a_label_may_be_longer_than_max_tokens(tmp_path):
    (answer,) = labelled(writing(tmp_path, "long"), ["long", "w"], ["go"], max_tokens=1)[1]
    assert (answer.output, answer.finish_reason, answer.output_tokens) == ("long", "stop", 1)


def test_try_shows_what_the_model_wanted_to_write_in_place_of_a_label(project):
    project.set(models=writing(project.folder, "Sure!"), choices=["yes", "no"])
    shown = project.write([{"prompt": "go"}]).cli("try").stdout
    assert "little of the probability" in shown and "wanted to write:\n    Sure!" in shown
    assert "probability" not in project.set(choices=["Sure", "no"]).cli("try").stdout


@BOTH_MODES
def test_a_choice_is_not_won_by_its_capital(smol, scores):
    system = {"role": "system", "content": "Answer with one word."}
    questions = ["What colour is grass?", "What colour is the sky?"]
    chats = [[system, {"role": "user", "content": question}] for question in questions]
    picks = set()
    for choices in (["green", "Blue", "red"], ["Green", "blue", "red"], ["green", "blue", "Red"]):
        _, answers = labelled(smol, choices, chats, scores=scores)
        picks.add(tuple(choices.index(answer.output) for answer in answers))
    assert len(picks) == 1 and picks.pop()[0] == 0


@BOTH_MODES
def test_a_choice_may_follow_a_space_where_the_prompt_lacks_one(smol, scores):
    capitals = {"Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi", "Norway": "Oslo"}
    shown = "France: Paris\nItaly: Rome\n"
    prompts, cities = [f"{shown}{country}:" for country in capitals], list(capitals.values())
    _, answers = labelled(smol, cities, prompts, raw=True, scores=scores)
    assert [answer.output for answer in answers] == cities
    reference = Reference(smol)
    logprobs = reference.logprobs(reference.llama.tokenize(prompts[0].encode(), False))[-1]
    firsts = [reference.llama.tokenize(f" {city}".encode(), False)[0] for city in cities]
    assert logprobs.argmax() == firsts[0] and answers[0].confidence > 0.75
