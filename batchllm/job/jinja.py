"""The sandbox for a job's templates. A missing value is an error, never the text "None"."""

import json
import keyword
from collections.abc import ItemsView, Iterable, Iterator, KeysView, ValuesView
from typing import Any, NoReturn

from jinja2 import StrictUndefined, Undefined, UndefinedError, nodes, pass_context
from jinja2.filters import sync_do_join
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchllm.job.chunks import chunks
from batchllm.texts import as_text, is_missing

# These would turn any value into Python's own text for it.
_TEXT_FILTERS = {"upper", "lower", "capitalize", "title", "trim", "replace", "center", "string"}
_TEXT_FILTERS |= {"striptags", "escape", "e", "safe", "wordcount", "chunks"}
_RESERVED_WORDS = ("row", "self", "range", "dict", "namespace", "true", "false", "none")


class _Missing(StrictUndefined):
    """False in a condition, so that `{% if note %}` guards an optional column."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __repr__(self) -> NoReturn:
        self._fail_with_undefined_error()

    @property
    def _undefined_message(self) -> str:
        return self._undefined_hint or f"no value for '{self._undefined_name}'"


class RowText(str):
    """Marks output that came from an expression and not from the template's own text."""

    __slots__ = ()

    def __str__(self) -> str:
        return self


class AuthorsText(RowText):
    """Marks a constant that an expression writes as it is."""

    __slots__ = ()


def expression_for(column: str) -> str:
    """How a template reads a column."""
    is_plain = column.isidentifier() and not keyword.iskeyword(column)
    if is_plain and column.lower() not in _RESERVED_WORDS:
        return column
    return f"row[{json.dumps(column, ensure_ascii=False)}]"


def bare_expression(source: str) -> str:
    """People also write one in braces. Raises TemplateSyntaxError if it is none."""
    source = source.strip()
    if source.startswith("{{") and source.endswith("}}"):
        source = source[2:-2]
    JINJA.compile_expression(source)  # for its wording of mistakes
    return source


def _written(value: Any) -> str:
    if is_missing(value):
        raise UndefinedError("an expression has no value")
    if isinstance(value, Iterator | KeysView | ValuesView | ItemsView | tuple):
        value = list(value)
    if callable(value) and not isinstance(value, Undefined):
        raise TypeError(f"'{getattr(value, '__name__', '?')}' is a function here, not a field")
    return value.decode() if isinstance(value, bytes) else str(as_text(value))


class _Environment(ImmutableSandboxedEnvironment):
    def getitem(self, obj: Any, argument: Any) -> Any:
        if not isinstance(obj, dict):
            return super().getitem(obj, argument)
        value = obj.get(argument)
        return self.undefined(name=str(argument)) if is_missing(value) else value

    def getattr(self, obj: Any, attribute: str) -> Any:
        # A field called `items` or `values` wins over the method of that name.
        if isinstance(obj, dict) and attribute in obj:
            return self.getitem(obj, attribute)
        return super().getattr(obj, attribute)


def _join(values: Iterable[Any], *arguments: Any, **options: Any) -> str:
    present = (value for value in values if not is_missing(value))
    return sync_do_join(nodes.EvalContext(JINJA), present, *arguments, **options)


def _finalize(value: Any) -> str:
    return value if isinstance(value, AuthorsText) else RowText(_written(value))


JINJA = _Environment(undefined=_Missing, finalize=_finalize)
JINJA.tests["none"] = lambda value: value is None or isinstance(value, Undefined)
JINJA.filters["join"] = _join
JINJA.filters["tojson"] = lambda value, indent=None: json.dumps(
    value, ensure_ascii=False, indent=indent, default=str
)
# Its output would differ on every run, and so would the requests' keys.
del JINJA.filters["random"]
JINJA.filters["as_text"] = _written
JINJA.filters["chunks"] = chunks
# Asking for the context keeps Jinja from folding the call into a plain string.
JINJA.filters["authors"] = pass_context(lambda _, text: AuthorsText(text))
# A column may have one of these names, so they are functions only where they are called.
FUNCTIONS = {name: JINJA.globals[name] for name in ("range", "dict", "namespace")}
JINJA.globals = {}


def parse(source: str) -> nodes.Template:
    def through_as_text(node: nodes.Expr) -> nodes.Expr:
        return nodes.Filter(node, "as_text", [], [], None, None, lineno=node.lineno)

    tree = JINJA.parse(source)
    for applied in list(tree.find_all(nodes.Filter)):
        if applied.name in _TEXT_FILTERS and applied.node:
            applied.node = through_as_text(applied.node)
    for joined in list(tree.find_all(nodes.Concat)):
        joined.nodes = list(map(through_as_text, joined.nodes))
    tree.set_environment(JINJA)
    return tree


def mark_constants(tree: nodes.Template) -> list[str]:
    """Those that are written as they are, as in `{{ "<|think|>" if hard }}`. Returns them."""
    found = []

    def marked(node: Any) -> Any:
        if isinstance(node, nodes.CondExpr):
            node.expr1, node.expr2 = marked(node.expr1), marked(node.expr2)
        if not isinstance(node, nodes.Const) or not isinstance(node.value, str):
            return node
        found.append(node.value)
        return nodes.Filter(node, "authors", [], [], None, None, lineno=node.lineno)

    for output in list(tree.find_all(nodes.Output)):
        output.nodes = list(map(marked, output.nodes))
    tree.set_environment(JINJA)
    return found
