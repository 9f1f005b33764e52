"""The job's templates, and what they read."""

from collections.abc import Iterator
from itertools import groupby, takewhile
from typing import Any

from jinja2 import UndefinedError, meta, nodes

from batchllm.errors import RowError
from batchllm.job.jinja import (
    FUNCTIONS,
    JINJA,
    AuthorsText,
    RowText,
    mark_constants,
    parse,
)
from batchllm.records import Row
from batchllm.texts import is_missing


class Parsed:
    def __init__(self, tree: nodes.Template) -> None:
        called = {getattr(call.node, "name", None) for call in tree.find_all(nodes.Call)}
        self._functions = {name: function for name, function in FUNCTIONS.items() if name in called}
        undeclared = meta.find_undeclared_variables(tree) - self._functions.keys()
        # Such as ("facts", "city").
        self.fields = [
            (node.node.name, node.attr)
            for node in tree.find_all(nodes.Getattr)
            if isinstance(node.node, nodes.Name) and not hasattr(dict, node.attr)
        ]
        self.names = frozenset(undeclared - {"row"})  # columns or earlier steps
        # As in `row | tojson`, where no column is named.
        named = sum(column_of_row(node) is not None for node in tree.find_all(nodes.Expr))
        self.reads_whole_row = sum(n.name == "row" for n in tree.find_all(nodes.Name)) > named
        # In the order in which they are used.
        self.variables = list(dict.fromkeys(_variables(tree, undeclared)))
        tests: Iterator[Any] = tree.find_all((nodes.If, nodes.CondExpr))
        guards = [
            *(node.test for node in tests),
            *(node for node in tree.find_all(nodes.Filter) if node.name in ("default", "d")),
            *tree.find_all(nodes.Or),
        ]
        self.optional = {name for node in guards for name in _variables(node, undeclared)}

    def _context(self, row: Row, answers: Row) -> Row:
        values = {name: answers[name] if name in answers else row.get(name) for name in self.names}
        present = {name: value for name, value in values.items() if not is_missing(value)}
        return {"row": row, **self._functions, **present}


def column_of_row(node: Any) -> str | None:
    if not isinstance(getattr(node, "node", None), nodes.Name) or node.node.name != "row":
        return None
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        return str(node.arg.value)
    return node.attr if isinstance(node, nodes.Getattr) and not hasattr(dict, node.attr) else None


def _variables(node: Any, undeclared: set[str]) -> Iterator[str]:
    if isinstance(node, nodes.Name) and node.name in undeclared - {"row"}:
        yield node.name
    elif (column := column_of_row(node)) is not None:
        yield column
    for child in node.iter_child_nodes():
        yield from _variables(child, undeclared)


class Template(Parsed):
    def __init__(self, source: str) -> None:
        tree = parse(source)
        super().__init__(tree)
        self.source = source
        self.constants = mark_constants(tree)
        self._template = JINJA.from_string(tree)
        self.literals: set[str] = set()
        top = [
            n for part in tree.body for n in (part.nodes if type(part) is nodes.Output else [part])
        ]
        leading: list[Any] = list(takewhile(lambda node: type(node) is nodes.TemplateData, top))
        self.is_constant = len(leading) == len(top)
        self.lead = "".join(node.data for node in leading)  # every rendering starts with this
        # Jinja writes neighbouring texts, such as those around a comment, as one.
        for output in tree.find_all(nodes.Output):
            for is_text, run in groupby(output.nodes, lambda n: type(n) is nodes.TemplateData):
                if is_text:
                    self.literals.add("".join(vars(node)["data"] for node in run))
        self._format = None
        self._pieces = [(getattr(n, "name", None), getattr(n, "data", "")) for n in top]
        if all(
            type(n) is nodes.TemplateData or (type(n) is nodes.Name and n.name in self.names)
            for n in top
        ):
            self._format = "".join(
                "{" + node.name + "}" if isinstance(node, nodes.Name) else _escaped(node)
                for node in top
            )

    def render(self, row: Row, answers: Row) -> str:
        if self._format and self._only_fills_in(row, answers):
            return self._format.format_map(row)
        return "".join(self._chunks(row, answers))

    def _only_fills_in(self, row: Row, answers: Row) -> bool:
        """Most templates only fill in text, which is ten times as fast without Jinja."""
        for name in self.variables:
            if type(row.get(name)) is not str:
                return False
        return not answers

    def render_marked(self, row: Row, answers: Row) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the stretches of it that are not the template's own."""
        if self._format and self._only_fills_in(row, answers):
            chunks = [(row[name] if name else text, bool(name)) for name, text in self._pieces]
        else:
            chunks = [(chunk, self._is_the_rows(chunk)) for chunk in self._chunks(row, answers)]
        spans, at = [], 0
        for text, is_the_rows in chunks:
            if is_the_rows:
                spans.append((at, at + len(text)))
            at += len(text)
        return "".join(text for text, _ in chunks), spans

    def _is_the_rows(self, chunk: str) -> bool:
        if isinstance(chunk, RowText):
            return not isinstance(chunk, AuthorsText)
        return chunk not in self.literals

    def _chunks(self, row: Row, answers: Row) -> list[str]:
        try:
            return list(self._template.generate(self._context(row, answers)))
        except UndefinedError as error:
            raise RowError("missing value", str(error)) from error
        except Exception as error:
            raise RowError("template", f"the template failed: {error}") from error


def _escaped(node: Any) -> str:
    return str(node.data).replace("{", "{{").replace("}", "}}")


OWN_PROMPT = Template("{{ prompt }}")  # of a job that has none
