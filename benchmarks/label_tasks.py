"""Labelled public tasks, as chats with their gold labels."""

import csv
import json
import random
import re
from pathlib import Path
from typing import NamedTuple

from workloads import load

TOPICS = ["World news", "Sports", "Business", "Science and technology"]
ANSWER_TYPES = {
    "ABBR": "An abbreviation",
    "DESC": "A description",
    "ENTY": "A thing",
    "HUM": "A person",
    "LOC": "A place",
    "NUM": "A number",
}


class Task(NamedTuple):
    name: str
    choices: list[str]
    chats: list[list[dict]]
    gold: list[str]


def in_two_styles(name, question, pairs, count):
    """Asked as a bare question, and after two answered examples of each label."""
    pairs = list(pairs)
    choices = sorted({label for _, label in pairs})
    chance = random.Random(0)
    chosen = chance.sample(pairs, count)
    gold = [label for _, label in chosen]

    def asking(text):
        return {
            "role": "user",
            "content": f"{text.strip()}\n{question} Options: {', '.join(choices)}",
        }

    yield Task(name, choices, [[asking(text)] for text, _ in chosen], gold)

    others = [pair for pair in pairs if pair not in chosen]
    shown = [p for label in choices for p in [p for p in others if p[1] == label][:2]]
    start = [{"role": "system", "content": f"{question} Answer with one of: {', '.join(choices)}"}]
    for text, label in chance.sample(shown, len(shown)):
        start += [
            {"role": "user", "content": text.strip()},
            {"role": "assistant", "content": label},
        ]
    chats = [[*start, {"role": "user", "content": text.strip()}] for text, _ in chosen]
    yield Task(f"{name}, with examples", choices, chats, gold)


def tasks(workloads: Path, clones: Path, count: int) -> list[Task]:
    """`clones` holds tonyzhaozh/few-shot-learning, cardiffnlp/tweeteval and clinc/oos-eval."""

    def lines(path):
        return (clones / path).read_text().removesuffix("\n").split("\n")

    def e2e(attribute):
        for row in load(workloads, "extract").rows:
            if found := re.search(rf"{attribute}\[(.*?)\]", row["attributes"]):
                yield row["text"], found[1]

    banking = load(workloads, "classify")
    eight = random.Random(0).sample(banking.settings["choices"], 8)
    intents = [(row["text"], row["label"]) for row in banking.rows if row["label"] in eight]
    in_words = [(text, label.replace("_", " ").capitalize()) for text, label in intents]
    news = csv.reader(lines("few-shot-learning/data/agnews/test.csv")[1:])
    reviews = lines("few-shot-learning/data/sst2/stsa.binary.test")
    questions = lines("few-shot-learning/data/trec/test.txt")
    tweets = "tweeteval/datasets/emotion"
    emotions = dict(line.split() for line in lines(f"{tweets}/mapping.txt"))
    felt = (emotions[number].capitalize() for number in lines(f"{tweets}/test_labels.txt"))
    travel = json.loads((clones / "oos-eval/data/domains.json").read_text())["travel"]
    requests = json.loads((clones / "oos-eval/data/data_small.json").read_text())["test"]
    intent = "What is the intent of this message?"
    sources = {
        "cuisine": ("What kind of food does it serve?", e2e("food")),
        "venue": ("What kind of venue is it?", e2e("eatType")),
        "8 intents": (intent, intents),
        "8 intents in words": (intent, in_words),
        "news": (
            "What is the topic of this article?",
            ((f"{title}. {text}", TOPICS[int(topic) - 1]) for topic, title, text in news),
        ),
        "reviews": (
            "What is the sentiment of this review?",
            ((line[2:], ["Negative", "Positive"][int(line[0])]) for line in reviews),
        ),
        "questions": (
            "What kind of answer does this question ask for?",
            ((line.partition(" ")[2], ANSWER_TYPES[line.partition(":")[0]]) for line in questions),
        ),
        "emotions": (
            "Which emotion does this tweet express?",
            zip(lines(f"{tweets}/test_text.txt"), felt, strict=True),
        ),
        "travel": (intent, (pair for pair in requests if pair[1] in travel)),
    }
    found = [
        task for name, source in sources.items() for task in in_two_styles(name, *source, count)
    ]
    gold = [row["label"] for row in banking.rows[:count]]
    return [
        *found,
        Task("77 intents", banking.settings["choices"], banking.messages()[:count], gold),
    ]
