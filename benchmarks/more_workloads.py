"""Write workloads that played no part in tuning, from made-up data.

python benchmarks/more_workloads.py FOLDER
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

THINGS = ["pump", "valve", "conveyor", "boiler", "crane", "chiller", "mixer", "press", "kiln"]
PLACES = ["north hall", "loading dock", "paint shop", "basement", "yard", "clean room"]
FAULTS = ["leaked oil", "ran hot", "made a grinding noise", "stopped twice", "lost pressure"]
REMEDIES = ["replaced a seal", "cleaned the filter", "tightened the belt", "reset the controller"]
COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]
TASKS = {
    "documents": {
        "system": "Answer from the maintenance log, in one sentence.",
        "prompt": "Log:\n{{ log }}\n\nQuestion: {{ question }}",
        "max_tokens": 24,
    },
    "uneven": {"prompt": "{{ request }}", "max_tokens": 400},
    "embed": {"task": "embed", "prompt": "{{ text }}"},
    "images": {"images": "image", "prompt": "{{ question }}", "max_tokens": 12},
    "rerank": {"task": "rerank", "query": "{{ question }}", "prompt": "{{ passage }}"},
}


def entry(chance: random.Random) -> str:
    thing, place, fault, remedy = map(chance.choice, (THINGS, PLACES, FAULTS, REMEDIES))
    return f"On day {chance.randrange(365)} the {thing} in the {place} {fault}, so we {remedy}."


def documents(chance: random.Random):
    """Logs of about 3,000 tokens, with four questions each, shuffled within blocks of eight."""
    for _ in range(32):
        logs = ["\n".join(entry(chance) for _ in range(128)) for _ in range(2)]
        block = [
            {"log": log, "question": f"What went wrong with the {thing}?"}
            for log in logs
            for thing in chance.sample(THINGS, 4)
        ]
        yield from chance.sample(block, len(block))


def uneven(chance: random.Random):
    """One row in six asks for hundreds of tokens, and the others for a few."""
    for number in range(1024):
        if number % 6:
            yield {
                "request": f"What is {chance.randrange(99)} + {number}? Reply with the number only."
            }
        else:
            yield {"request": f"Write a long, detailed story about this: {entry(chance)}"}


def embed(chance: random.Random):
    for _ in range(20_000):
        yield {"text": " ".join(entry(chance) for _ in range(chance.choice((1, 1, 1, 2, 4))))}


def images(chance: random.Random, folder: Path):
    questions = ["What colour is the shape?", "What shape is it?", "Is there any text?"]
    for number in range(16):
        picture = Image.new("RGB", (512, 96), "white")
        left = chance.randrange(420)
        draw = getattr(ImageDraw.Draw(picture), chance.choice(("ellipse", "rectangle")))
        draw((left, 8, left + 80, 88), fill=chance.choice(COLOURS))
        picture.save(path := folder.absolute() / f"shape-{number}.png")
        yield from ({"image": str(path), "question": question} for question in questions)


def rerank(chance: random.Random):
    """Twenty passages of two to six sentences for each question."""
    for _ in range(500):
        question = f"Why did the {chance.choice(THINGS)} in the {chance.choice(PLACES)} fail?"
        for _ in range(20):
            passage = " ".join(entry(chance) for _ in range(chance.randint(2, 6)))
            yield {"question": question, "passage": passage}


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(1)
    made = (documents(chance), uneven(chance), embed(chance), images(chance, folder))
    made += (rerank(chance),)
    for name, rows in zip(TASKS, made, strict=True):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "tasks.json").write_text(json.dumps(TASKS, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
