"""A workload: job settings, and rows. A folder holds tasks.json and NAME.jsonl for each."""

import json
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import jinja2

# Random weights never end an answer, so its length is set: a label, a few words, or free text.
RANDOM_ANSWER_TOKENS = {"classify": 1, "qa": 8}
RANDOM_TEXT_TOKENS = 32


@dataclass(frozen=True)
class Workload:
    name: str
    settings: dict
    rows: list[dict]

    @property
    def embeds(self) -> bool:
        return self.settings.get("task") == "embed"

    @property
    def reranks(self) -> bool:
        return self.settings.get("task") == "rerank"

    def choice_grammar(self) -> str:
        return "root ::= " + " | ".join(map(json.dumps, self.settings["choices"]))

    def prompts(self, key: str = "prompt") -> list[str]:
        template = jinja2.Template(self.settings[key])
        return [template.render(row) for row in self.rows]

    def messages(self) -> list[list[dict]]:
        system = self.settings.get("system")
        start = [{"role": "system", "content": system}] if system else []
        return [[*start, {"role": "user", "content": prompt}] for prompt in self.prompts()]

    def part_indexes(self, count: int) -> list[int]:
        """Fewer rows that still share as much: neighbours by prompt, in their original order."""
        prompts = self.prompts()
        by_prompt = sorted(range(len(prompts)), key=prompts.__getitem__)
        return sorted(by_prompt[:count])

    def part(self, count: int) -> "Workload":
        return replace(self, rows=[self.rows[index] for index in self.part_indexes(count)])

    def for_random_weights(self) -> "Workload":
        """With no constraint and a fixed length, every contender writes as many tokens."""
        constraints = ("choices", "json_schema")
        settings = {key: value for key, value in self.settings.items() if key not in constraints}
        settings["max_tokens"] = RANDOM_ANSWER_TOKENS.get(self.name, RANDOM_TEXT_TOKENS)
        return replace(self, settings=settings)

    def with_setting(self, key: str, value) -> "Workload":
        """A dotted key, such as resources.slots, names a setting inside another."""
        settings = inner = deepcopy(self.settings)
        *parents, name = key.split(".")
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[name] = value
        return replace(self, settings=settings)

    def write_job(self, folder: Path, **keys) -> Path:
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        job = {**self.settings, "inputs": "rows.jsonl", "output": "results", **keys}
        (folder / "job.yaml").write_text(json.dumps(job))
        return folder / "job.yaml"


def load(folder: Path, request: str) -> Workload:
    """`request` is NAME or NAME:ROWS."""
    name, _, count = request.partition(":")
    settings = json.loads((folder / "tasks.json").read_text())[name]
    with (folder / f"{name}.jsonl").open() as file:
        rows = [json.loads(line) for line in islice(file, int(count) if count else None)]
    return Workload(name, settings, rows)
