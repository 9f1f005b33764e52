"""`each`: a Jinja expression that gives a row's items."""

import json
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from contextlib import suppress
from typing import Any

from jinja2 import TemplateSyntaxError, Undefined, UndefinedError, nodes

from batchllm.errors import RowError
from batchllm.job.jinja import JINJA, bare_expression, parse
from batchllm.job.templates import Parsed, column_of_row
from batchllm.records import Row
from batchllm.texts import well_formed

MAX_ITEMS = 100_000  # of one row
ITEM_VARIABLES = ("item", "item_index")
_LISTS = (list, tuple, range, Iterator, KeysView, ValuesView, ItemsView)


class Each(Parsed):
    def __init__(self, source: str) -> None:
        tree = parse("{% set items = (" + bare_expression(source) + ") %}")
        super().__init__(tree)
        _check_chunk_sizes(tree)
        self._template = JINJA.from_string(tree)
        expression = next(tree.find_all(nodes.Assign)).node
        # As in `each: pages` or `each: row["All pages"]`. It may also be an earlier step's name.
        self.bare_name = self.variables[0] if _is_bare(expression) and self.variables else None

    def items(self, row: Row, answers: Row) -> list[Any]:
        try:
            module: Any = self._template.make_module(self._context(row, answers))
            items = _as_list(module.items)
        except UndefinedError as error:
            raise RowError("missing value", str(error)) from error
        except Exception as error:
            raise RowError("template", f"`each` failed: {error}") from error
        if len(items) > MAX_ITEMS:
            raise RowError("template", f"`each` gave more than the limit of {MAX_ITEMS:,} items")
        return items


def _is_bare(expression: nodes.Node) -> bool:
    return isinstance(expression, nodes.Name) or column_of_row(expression) is not None


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, Undefined):
        str(value)  # raises, with the name of what is missing
    if isinstance(value, str):
        with suppress(ValueError):  # a CSV file holds a list as JSON
            value = json.loads(value.strip() or "[]")
    if isinstance(value, _LISTS):
        return list(map(_plain, value))
    raise TypeError(
        "it must give a list. For a text, write `text | chunks(4000)` or `text.split(';')`"
    )


def _plain(value: Any) -> Any:
    """As a row's value: it can be stored, and read more than once."""
    if isinstance(value, _LISTS):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {_plain(key): _plain(field) for key, field in value.items()}
    if isinstance(value, str):
        return well_formed(value)
    return None if isinstance(value, Undefined) else value


def _check_chunk_sizes(tree: nodes.Template) -> None:
    """Where they are constants, so that a mistake does not have to fail every row."""
    for call in (each for each in tree.find_all(nodes.Filter) if each.name == "chunks"):
        try:
            arguments = [argument.as_const() for argument in call.args]
            JINJA.filters["chunks"]("", *arguments, **dict(k.as_const() for k in call.kwargs))
        except nodes.Impossible:
            continue
        except (TypeError, ValueError) as error:
            raise TemplateSyntaxError(str(error), call.lineno) from error
