"""An HTML tree laid out as plain text. Word files and slides come this way too."""

import re
from collections.abc import Iterator

from selectolax.lexbor import LexborNode

# fmt: off
_UNSEEN = {
    "annotation", "annotation-xml", "audio", "canvas", "datalist", "desc", "iframe", "metadata",
    "noembed", "noframes", "script", "style", "template", "title", "video", "xml",
}
_PARAGRAPHS = {
    "address", "article", "aside", "blockquote", "details", "dl", "fieldset", "figure", "footer",
    "h1", "h2", "h3", "h4", "h5", "h6", "header", "hr", "main", "menu", "nav", "ol", "p", "pre",
    "section", "table", "ul",
}
_LINES = {
    "caption", "center", "dd", "div", "dt", "figcaption", "form", "legend", "li", "summary", "td",
    "th", "tr",
}
_ROMAN = {
    1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl", 10: "x",
    9: "ix", 5: "v", 4: "iv", 1: "i",
}
# fmt: on
_BOXES = {"button", "label", "option", "text", "textarea"}  # in a line, but apart from the words
_HIDING_STYLE = re.compile(r"(?<![\w-])(display\s*:\s*none|visibility\s*:\s*hidden)", re.IGNORECASE)
_EXPONENT = re.compile(r"[-+−–]?\d")
_MAX_INDENTS = 12
_MAX_COLUMN_SPAN = 100


def plain_text(root: LexborNode | None) -> str:
    """Paragraphs are apart by blank lines. A list's item or a table's row starts a line."""
    writer = _Writer()
    # A stack of our own, since tags that are never closed nest deeper than Python's calls may.
    stack = [writer.element(root)] if root else []
    while stack:
        child = next(stack[-1], None)
        if child is None:
            stack.pop()
        elif child.is_text_node:
            writer.text(child.text_content or "")
        elif child.is_element_node and _is_shown(child):
            stack.append(writer.element(child))
    return "".join(writer.parts)


class _Writer:
    def __init__(self) -> None:
        self.parts: list[str] = []
        # What is owed before the next word, if one comes.
        self._line_ends, self._space, self._marker = 0, False, ""
        self._indents: list[str] = []
        self._open_items = self._open_pres = 0
        # Both by the node's id, from when its list or table opens until it is reached.
        self._markers: dict[int, str] = {}
        self._rows: dict[int, str] = {}

    def text(self, text: str) -> None:
        if self._open_pres:
            self._write(text)
        else:
            self._space |= text[:1].isspace()
            self._write(" ".join(text.split()))
            self._space |= text[-1:].isspace()

    def element(self, node: LexborNode) -> Iterator[LexborNode]:
        """Opens the element, yields the children that are to be written, and closes it."""
        tag = node.tag
        children = node.iter(include_text=True)
        self._set_apart(tag)
        if tag == "br":
            self._line_ends = min(self._line_ends + 1, 2)
        elif tag == "tr" and node.mem_id in self._rows:
            self._write(self._rows.pop(node.mem_id))
        elif tag == "li":
            self._marker = self._markers.pop(node.mem_id, "-") + " "
            self._open_items += 1
            yield from self._indented(children, "  ")
            self._open_items -= 1
            self._marker = ""
        elif tag == "blockquote":
            yield from self._indented(children, "> ")
        elif tag == "pre":
            self._open_pres += 1
            yield from children
            self._open_pres -= 1
        else:
            if tag == "table":
                self._rows |= _row_lines(node)
            elif tag == "ol":
                self._markers |= _item_markers(node)
            elif tag == "sup" and self._is_after_digit() and _EXPONENT.match(node.text()):
                self._write("^")  # or a million would read as 106
            yield from children
        self._set_apart(tag)

    def _indented(self, children: Iterator[LexborNode], indent: str) -> Iterator[LexborNode]:
        self._indents.append(indent)
        yield from children
        self._indents.pop()

    def _is_after_digit(self) -> bool:
        return bool(self.parts) and self.parts[-1][-1].isdigit()

    def _set_apart(self, tag: str | None) -> None:
        if tag in _PARAGRAPHS and not self._open_items:
            self._line_ends = 2
        elif tag in _PARAGRAPHS or tag in _LINES:
            self._line_ends = max(self._line_ends, 1)
        elif tag in _BOXES:
            self._space = True

    def _write(self, text: str) -> None:
        if not text:
            return
        if self._line_ends or not self.parts:
            line_ends = "\n" * self._line_ends if self.parts else ""
            indent = "".join(self._indents[:_MAX_INDENTS])
            if self._marker:
                indent = indent.removesuffix("  ") + self._marker
            text = line_ends + indent + text
        elif self._space:
            text = " " + text
        self.parts.append(text)
        self._line_ends, self._space, self._marker = 0, False, ""


def _is_shown(node: LexborNode) -> bool:
    tag, attributes = node.tag, node.attributes
    if tag == "option":
        return "selected" in attributes
    if tag == "dialog":
        return "open" in attributes
    if "hidden" in attributes and attributes["hidden"] != "until-found":
        return False
    return tag not in _UNSEEN and not _HIDING_STYLE.search(attributes.get("style") or "")


def _children(node: LexborNode, *tags: str) -> list[LexborNode]:
    return [child for child in node.iter() if child.tag in tags and _is_shown(child)]


def _whole_number(node: LexborNode, attribute: str, default: int) -> int:
    try:
        return int(node.attributes.get(attribute) or default)
    except ValueError:
        return default


def _item_markers(ordered_list: LexborNode) -> dict[int, str]:
    items = _children(ordered_list, "li")
    is_reversed = "reversed" in ordered_list.attributes
    number = _whole_number(ordered_list, "start", len(items) if is_reversed else 1)
    kind = ordered_list.attributes.get("type") or "1"
    markers = {}
    for item in items:
        number = _whole_number(item, "value", number)
        # Word's own markers, such as 2.3.1, come as an attribute.
        markers[item.mem_id] = item.attributes.get("word-marker") or f"{_numeral(number, kind)}."
        number += -1 if is_reversed else 1
    return markers


def _numeral(number: int, kind: str) -> str:
    if kind not in ("a", "A", "i", "I") or not 0 < number < 4000:
        return str(number)
    numeral = ""
    if kind in ("i", "I"):
        for value, letters in _ROMAN.items():
            times, number = divmod(number, value)
            numeral += letters * times
    else:
        while number:
            number, letter = divmod(number - 1, 26)
            numeral = chr(ord("a") + letter) + numeral
    return numeral.upper() if kind.isupper() else numeral


def _row_lines(table: LexborNode) -> dict[int, str]:
    """Each row as a line. Rows that only arrange a page are left out, to be read as paragraphs."""
    rows: dict[int, dict[int, str]] = {}
    for group in _children(table, "thead", "tbody", "tfoot"):
        free_from: dict[int, int] = {}  # by column, the first row that no cell above reaches
        for number, row in enumerate(_children(group, "tr")):
            if row.css_first("table"):
                continue
            column, texts = 0, {}
            for cell in _children(row, "td", "th"):
                while free_from.get(column, 0) > number:
                    column += 1
                if text := " ".join(plain_text(cell).split()):
                    texts[column] = text
                for _ in range(min(max(_whole_number(cell, "colspan", 1), 1), _MAX_COLUMN_SPAN)):
                    free_from[column] = number + _whole_number(cell, "rowspan", 1)
                    column += 1
            rows[row.mem_id] = texts
    # Columns that are empty throughout are only there for spacing.
    columns = sorted({column for texts in rows.values() for column in texts})
    if len(columns) < 2:
        return {}
    return {
        row: " | ".join(texts.get(column, "") for column in columns).rstrip() if texts else ""
        for row, texts in rows.items()
    }
