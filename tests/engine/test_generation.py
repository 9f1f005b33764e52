from collections import Counter

import numpy as np
import pytest
from in_process import answer_all, engine_for, request
from tiny_models import scripted_model

from batchllm.engine.llama.sampler import Sampler
from batchllm.engine.logits import likeliest
from batchllm.records import Sampling, Settings


def say(tmp_path, script, **settings):
    path = scripted_model(tmp_path / "m.gguf", [b"\n", *script])
    return answer_all(engine_for(path, Settings(**settings)), ["go"])[0]


def test_characters_that_span_tokens_survive(tmp_path):
    script = [bytes([byte]) for byte in "a🙂語".encode()]
    whole = say(tmp_path, script)
    assert (whole.output, whole.finish_reason, whole.output_tokens) == ("a🙂語", "stop", 9)
    cut = say(tmp_path, script, max_tokens=7)
    assert (cut.output, cut.finish_reason) == ("a🙂", "length")


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        (["cEN"], "xab"),
        (["END"], "xabc"),
        (["D!y"], "xabcEN"),
        (["!", "bcE"], "xa"),
        (["?"], "xabcEND!yz"),
    ],
)
def test_a_stop_string_may_span_tokens_or_end_inside_one(tmp_path, stops, expected):
    answer = say(tmp_path, [b"x", b"abc", b"END!", b"y", b"z"], stop=tuple(stops))
    assert (answer.output, answer.finish_reason) == (expected, "stop")


def test_penalties_break_a_loop(tmp_path):
    loop = [b"x", b"y", b"x"]
    assert say(tmp_path, loop, max_tokens=9).output == "xyxyxyxyx"
    assert say(tmp_path, loop, sampling=Sampling(presence_penalty=12)).output == "xy"
    assert say(tmp_path, loop, sampling=Sampling(repeat_penalty=3)).output == "xy"
    assert say(tmp_path, loop, sampling=Sampling(frequency_penalty=5)).output == "xyxy"


def test_a_seed_follows_the_key_and_not_the_slot(tiny):
    settings = Settings(max_tokens=12, sampling=Sampling(temperature=4))
    requests = [request(f"row {n // 3}", sample=n % 3) for n in range(12)]
    together = answer_all(engine_for(tiny, settings), requests)
    alone = answer_all(engine_for(tiny, settings, slots=1), requests[::-1])[::-1]
    assert [a.output for a in together] == [a.output for a in alone]
    assert len({answer.output for answer in together}) == 12
    assert together[1].cached_tokens == together[1].prompt_tokens - 1


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.9}, [0.526, 0.316, 0.158, 0]),
        ({"min_p": 0.5}, [0.625, 0.375, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(keys, expected):
    logits = np.log(np.array([1e-30, 0.05, 0.5, 0.15, 0.3], np.float32))
    sampler = Sampler(Sampling(**{"temperature": 1, **keys}), 1, 5, 10)
    counts = Counter(sampler.sample(logits, None) for _ in range(4000))
    shares = [counts[token] / 4000 for token in (2, 4, 3, 1)]
    assert shares == pytest.approx(expected, abs=0.025)
    assert [share == 0 for share in shares] == [share == 0 for share in expected]


@pytest.mark.parametrize("seed", range(20))
def test_dropping_unlikely_tokens_changes_no_penalized_pick(seed):
    chance = np.random.default_rng(seed)
    repeat, presence = chance.choice([0.3, 1, 3]), chance.choice([-40, 1, 40])
    sampling = Sampling(seed % 2, repeat_penalty=repeat, presence_penalty=presence)
    quick, whole = (Sampler(sampling, seed, 60, 40) for _ in range(2))
    whole._margin = np.inf
    for _ in range(40):
        logits = 15 * chance.standard_normal(60, np.float32)
        allowed = np.unique(chance.integers(60, size=4)) if chance.random() < 0.5 else None
        token = whole.sample(logits, allowed)
        assert quick.sample(logits, allowed) == token
        quick.accept(token)
        whole.accept(token)


@pytest.mark.parametrize("count", [0, 1, 7, 100])
def test_the_likeliest_tokens_are_those_of_a_full_sort(count):
    scattered = np.random.default_rng(count).standard_normal(1003, np.float32)
    for logits in (scattered, np.sort(scattered)):
        assert likeliest(logits, count) == np.argsort(-logits)[:count].tolist()
