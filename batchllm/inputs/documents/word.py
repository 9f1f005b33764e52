"""Word files. anydoc reads the body, as it alone gives clauses and notes the numbers that Word
shows. office_oxide adds what anydoc leaves out: headers, footers and the fields of old forms."""

import io
import zipfile
from html import escape

import anydoc
from selectolax.lexbor import LexborHTMLParser

from batchllm.inputs.documents.formats import Extracted, UnreadableError
from batchllm.inputs.documents.office import office_html
from batchllm.inputs.documents.plain_text import plain_text

_LIST_TYPES = {"lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}


def read(data: bytes, encoding: str) -> Extracted:
    page = LexborHTMLParser(office_html(data, "docx"))
    try:
        document = anydoc.to_document(data, "docx")
    except anydoc.ResourceLimitError as error:
        raise UnreadableError("the file expands to too much. Split it into parts.") from error
    # Each section has its own, which are mostly the same.
    headers = dict.fromkeys(map(plain_text, page.css("header")))
    footers = dict.fromkeys(map(plain_text, page.css("footer")))
    if _has_form_fields(data):
        page.strip_tags(["header", "footer"])
    else:
        page = LexborHTMLParser(_Html(document).whole())
    body = plain_text(page.body)
    return Extracted("\n\n".join(filter(None, [*headers, body, *footers])))


def _has_form_fields(data: bytes) -> bool:
    with zipfile.ZipFile(io.BytesIO(data)) as package:
        if "word/document.xml" not in package.namelist():
            return False
        body = package.read("word/document.xml")
    return b"<w:checkBox>" in body or b"<w:ddList>" in body


class _Html:
    """anydoc's tree as HTML, so that lists and tables are laid out as in every other format."""

    def __init__(self, document: anydoc.Document) -> None:
        self._document = document
        self._note_numbers = {note.id: number for number, note in enumerate(document.notes, 1)}

    def whole(self) -> str:
        notes = "".join(
            f'<li word-marker="[{number}]">{self._blocks(note.blocks)}</li>'
            for number, note in enumerate(self._document.notes, 1)
        )
        return f"{self._blocks(self._document.blocks)}<ol>{notes}</ol>"

    def _blocks(self, blocks: list[anydoc.Block]) -> str:
        return "".join(map(self._block, blocks))

    def _block(self, block: anydoc.Block) -> str:
        if items := block.list:
            return self._list(items)
        if table := block.table:
            rows = ("".join(map(self._cell, row)) for row in table.grid)
            return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"
        if quoted := block.blocks:
            return f"<blockquote>{self._blocks(quoted)}</blockquote>"
        if code := block.text:
            return f"<pre>{escape(code)}</pre>"
        return f"<p>{self._inlines(block.content or [])}</p>"

    def _list(self, items: anydoc.List) -> str:
        html = "".join(
            f'<li word-marker="{escape(item.marker_label or "")}">{self._blocks(item.blocks)}</li>'
            for item in items.items
        )
        if items.marker == "bullet":
            return f"<ul>{html}</ul>"
        return f'<ol type="{_LIST_TYPES.get(items.marker, "1")}" start="{items.start}">{html}</ol>'

    def _cell(self, slot: anydoc.CellSlot) -> str:
        cell = slot.cell  # None where a merged cell covers the slot
        return f"<td>{self._blocks(cell.blocks) if cell else ''}</td>"

    def _inlines(self, inlines: list[anydoc.Inline]) -> str:
        return "".join(map(self._inline, inlines))

    def _inline(self, inline: anydoc.Inline) -> str:
        if inline.kind == "line_break":
            return "<br>"
        if inline.kind == "checkbox":
            return "☒" if inline.checked else "☐"
        if inline.note_id in self._note_numbers:
            return f"[{self._note_numbers[inline.note_id]}]"
        return escape(inline.text or "") + self._inlines(inline.content or [])
