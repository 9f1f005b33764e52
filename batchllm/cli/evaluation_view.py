"""An evaluation as text."""

import textwrap
from collections.abc import Iterator
from typing import Any

from batchllm.cli.text import printable, table
from batchllm.output.evaluation import tables

_SHOWN_MISTAKES = 5
_LONGEST_LABEL = 32
_WIDTH = 100


def evaluation_lines(evaluation: dict[str, Any]) -> Iterator[str]:
    """The summary comes last, where a terminal leaves it in sight."""
    for result in evaluation["results"]:
        if result["scored"]:
            yield from _details(result)
    for note in evaluation["notes"]:
        yield _paragraph(note)
    for column, (results, comparisons) in tables.by_gold_column(evaluation).items():
        yield printable(f"Against '{column}':\n")
        yield _table(tables.figures(results))
        yield _table(tables.counts(results))
        yield _paragraph(tables.COUNTS_EXPLAINED)
        for result in results:
            yield from (_paragraph(f"{tables.name_of(result)}: {n}") for n in result["notes"])
        yield from (_paragraph(tables.verdict(comparison)) for comparison in comparisons)
        if comparisons:
            yield _paragraph(tables.COMPARISONS_EXPLAINED)


def _details(result: dict[str, Any]) -> Iterator[str]:
    yield printable(f"{tables.name_of(result)} against '{result['gold']}':\n")
    yield _table(tables.labels(result), _LONGEST_LABEL)
    yield _table(_matrix(result["confusion"]), _LONGEST_LABEL)
    if result["confidence"]:
        yield _table(tables.confidence(result))
    if result["mistakes"]:
        header, *rows = tables.mistakes(result, with_inputs=False)
        shortened = [[row[0], *(_cell(c, _LONGEST_LABEL) for c in row[1:])] for row in rows]
        yield _table([["worst mistakes", *header[1:]], *shortened[:_SHOWN_MISTAKES]])


def _matrix(confusion: dict[str, Any]) -> tables.Table:
    gold, answers = confusion["gold"], confusion["answers"]
    if sum(len(name) + 2 for name in answers) > _WIDTH - _LONGEST_LABEL:
        # The labels are numbered, so that the columns can be narrow.
        shared = range(confusion["labels"])
        gold = [f"{n + 1}. {gold[n]}" for n in shared] + gold[len(shared) :]
        answers = [str(n + 1) for n in shared] + answers[len(shared) :]
    rows = zip(gold, confusion["counts"], strict=True)
    body = [[name, *(f"{count:,}" for count in counts)] for name, counts in rows]
    return [["gold \\ answer", *answers], *body]


def _cell(text: str, longest: int | None) -> str:
    text = printable(" ".join(text.split()))
    return text[: longest - 3] + "..." if longest and len(text) > longest else text


def _table(rows: tables.Table, longest: int | None = None) -> str:
    lines = table([_cell(text, longest) for text in row] for row in rows)
    return "".join(line.rstrip() + "\n" for line in lines)


def _paragraph(text: str) -> str:
    lines = textwrap.wrap(printable(text), _WIDTH, break_long_words=False, break_on_hyphens=False)
    return "".join(f"  {line}\n" for line in lines)
