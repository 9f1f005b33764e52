"""`when` and `check`: a Jinja expression whose operators read cells as a spreadsheet does."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from jinja2 import Undefined, UndefinedError, nodes
from jinja2.visitor import NodeTransformer

from batchllm.errors import RowError
from batchllm.job import cells
from batchllm.job.jinja import JINJA, bare_expression, parse
from batchllm.job.templates import Parsed
from batchllm.records import Row

ANSWER_VARIABLES = ("output", "parsed")  # in a check
_ARITHMETIC = (nodes.Sub, nodes.Mul, nodes.Div, nodes.FloorDiv, nodes.Mod, nodes.Pow)


class Condition(Parsed):
    def __init__(self, source: str, prose: Collection[str] = (), key: str = "when") -> None:
        """`prose` is the column that the prompt is about, if there is just one."""
        self.source, self._key = bare_expression(source), key
        tree = parse("{{ " + self.source + " }}")
        super().__init__(tree)
        self.compared = list(_compared_with_constants(tree))
        output: Any = tree.body[0]
        output.nodes = [_AsInASpreadsheet(prose).truth_of(output.nodes[0])]
        tree.set_environment(_CONDITIONS)
        self._template = _CONDITIONS.from_string(tree)

    def holds(self, row: Row, answers: Row) -> bool:
        try:
            return self._template.render(self._context(row, answers)) == "true"
        except UndefinedError:
            return False
        except Exception as error:
            raise RowError("template", f"`{self._key}` failed: {error}") from error


def _compared_with_constants(tree: nodes.Template) -> Any:
    """Such as ("judge", 5) for `judge == 5`."""
    for node in tree.find_all(nodes.Compare):
        name, (operand, *_) = node.expr, node.ops
        values: Any = [operand.expr] if operand.op in ("eq", "ne") else []
        if operand.op in ("in", "notin"):
            values = getattr(operand.expr, "items", [])
        if isinstance(name, nodes.Name):
            yield from ((name.name, v.value) for v in values if isinstance(v, nodes.Const))


def _through(name: str, node: Any, *arguments: Any) -> nodes.Filter:
    values = [a if isinstance(a, nodes.Node) else nodes.Const(a) for a in arguments]
    return nodes.Filter(node, name, values, [], None, None, lineno=1)


class _AsInASpreadsheet(NodeTransformer):
    def __init__(self, prose: Collection[str]) -> None:
        self._prose = prose

    def truth_of(self, node: Any) -> Any:
        if isinstance(node, nodes.And | nodes.Or):
            return type(node)(self.truth_of(node.left), self.truth_of(node.right), lineno=1)
        is_prose = any(_column(part) in self._prose for part in (node, *node.find_all(nodes.Expr)))
        return _through("is_true", self.visit(node), is_prose)

    def visit_Not(self, node: nodes.Not) -> Any:
        return nodes.Not(self.truth_of(node.node), lineno=1)

    def visit_Compare(self, node: nodes.Compare) -> Any:
        left = self.visit(node.expr)
        result: Any = None
        for operand in node.ops:
            right = self.visit(operand.expr)
            # Two columns are compared letter by letter, as one may be the other's correction.
            loosely = any(isinstance(side, nodes.Literal) for side in (left, right))
            part = _through("compare", left, operand.op, right, loosely)
            left, result = right, nodes.And(result, part, lineno=1) if result else part
        return result

    def visit_Add(self, node: nodes.Add) -> Any:
        return _through("plus", self.visit(node.left), self.visit(node.right))

    def generic_visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        node = super().generic_visit(node)
        if isinstance(node, _ARITHMETIC):
            node.left, node.right = _through("number", node.left), _through("number", node.right)
        return node


def _column(node: Any) -> Any:
    if isinstance(node, nodes.Getitem):
        return getattr(node.arg, "value", None)
    return getattr(node, "attr", None) or (isinstance(node, nodes.Name) and node.name)


def _compare(left: Any, name: str, right: Any, loosely: bool) -> bool:
    left, right = ("" if isinstance(side, Undefined) else side for side in (left, right))
    if name in ("eq", "ne"):
        return cells.equal(left, right, loosely) == (name == "eq")
    if name not in ("in", "notin"):
        return cells.in_order(name, left, right)
    if isinstance(right, str):
        return (left != "" and str(left) in right) == (name == "in")
    return any(cells.equal(left, item, loosely) for item in right) == (name == "in")


def _as_a_test(name: str, left: Any, right: Any) -> bool:
    return _compare(left, name, right, True)


def _number(value: Any) -> Any:
    number = cells.required_number(value) if isinstance(value, str) else value
    if number is None:
        raise UndefinedError("a cell is empty")
    if not isinstance(value, str):
        return number
    return int(number) if number == int(number) else float(number)


def _plus(left: Any, right: Any) -> Any:
    are_texts = isinstance(left, str) and isinstance(right, str)
    if are_texts and None in (cells.as_number(left), cells.as_number(right)):
        return left + right
    return _number(left) + _number(right)


def _reading_numbers(convert: Callable[..., Any]) -> Callable[..., Any]:
    """Jinja's `float` and `int` make 0 of 15% and of 1,200."""

    def converted(value: Any, *arguments: Any, **options: Any) -> Any:
        has_digits = isinstance(value, str) and any(map(str.isdigit, value))
        number = cells.required_number(value) if has_digits and not arguments else None
        return convert(value if number is None else number, *arguments, **options)

    return converted


_CONDITIONS = JINJA.overlay()
_CONDITIONS.filters = JINJA.filters | {
    "is_true": cells.is_true,
    "compare": _compare,
    "number": _number,
    "plus": _plus,
    "float": _reading_numbers(JINJA.filters["float"]),
    "int": _reading_numbers(JINJA.filters["int"]),
}
_COMPARING_TESTS = {"eq": "eq", "equalto": "eq", "ne": "ne", "in": "in", "lt": "lt", "gt": "gt"}
_COMPARING_TESTS |= {"le": "lteq", "ge": "gteq", "lessthan": "lt", "greaterthan": "gt"}
_TESTS: dict[str, Any] = {
    **{test: partial(_as_a_test, name) for test, name in _COMPARING_TESTS.items()},
    "true": lambda value: _compare(value, "eq", True, True),
    "false": lambda value: _compare(value, "eq", False, True),
    "number": lambda value: cells.as_number(value) is not None,
}
_CONDITIONS.tests = JINJA.tests | _TESTS
