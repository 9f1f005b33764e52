"""PDF, through PDFium: each page's text, or its picture."""

import ctypes
import math
import re
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import pypdfium2
from pypdfium2 import raw as pdfium

from batchllm.inputs.documents.formats import Extracted, UnreadableError, broken, encrypted

if TYPE_CHECKING:
    from PIL import Image

_PIXELS_A_POINT = 150 / 72
_MAX_PIXELS_A_SIDE = 2000
# Gaps, in heights of a line.
_CELL_GAP = 1.1
_PARAGRAPH_GAP = 0.35  # on top of the page's usual gap between lines
_MAX_LINE_GAP = 1.5  # more than double spacing leaves
_BROKEN_WORD = "\x02"  # PDFium's mark for a hyphen and the line end after it
_WORD = re.compile(r"\S+")
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_TICKED_FIELDS = (pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON)


class _Gap(NamedTuple):
    ends_line: bool
    size: float


def read(data: bytes, encoding: str) -> Extracted:
    pages = []
    with closing(_open(data)) as document:
        for number in range(len(document)):
            with closing(document[number]) as page:
                fields = "\n".join(dict.fromkeys(_filled_fields(document.formenv, page)))
                pages.append(f"{_page_text(page)}\n\n{fields}")
    return Extracted("", pages)


def render_page(data: bytes, page: int) -> "Image.Image":
    """The page as a viewer shows it. Pages count from 0."""
    with closing(_open(data)) as document:
        if not 0 <= page < len(document):
            raise ValueError(f"the PDF has no page {page + 1}: its last is {len(document)}")
        try:
            shown = document[page]
            # The renderer rounds up.
            scale = min(_PIXELS_A_POINT, (_MAX_PIXELS_A_SIDE - 0.5) / max(*shown.get_size(), 1))
            image: Image.Image = shown.render(scale=scale).to_pil().convert("RGB")
        except (pypdfium2.PdfiumError, ValueError) as error:
            raise broken(".pdf") from error
    return image


def _open(data: bytes) -> Any:
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        is_locked = error.err_code in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY)
        raise (encrypted() if is_locked else broken(".pdf")) from error
    if document.get_formtype() == pdfium.FORMTYPE_XFA_FULL:
        document.close()
        # Its one page only asks for another viewer.
        raise UnreadableError("the PDF is a dynamic XFA form. Print it to a PDF from Adobe Reader.")
    document.init_forms()
    pdfium.FPDF_RemoveFormFieldHighlight(document.formenv)
    return document


def _page_text(page: Any) -> str:
    """PDFium gives the words in order. The gaps between them show cells and paragraphs."""
    with closing(page.get_textpage()) as text_page:
        # One by one, as the page's whole text leaves some out and would not match their boxes.
        characters = text_page.raw
        codes = (
            pdfium.FPDFText_GetUnicode(characters, at) for at in range(text_page.count_chars())
        )
        words = list(_WORD.finditer("".join([chr(min(code, sys.maxunicode)) for code in codes])))
        gaps = [_gap(characters, left.end() - 1, right.start()) for left, right in pairwise(words)]
    if not words:
        return ""
    line_gaps = sorted(gap.size for gap in gaps if gap.ends_line) or [0]
    paragraph_gap = min(line_gaps[len(line_gaps) // 4] + _PARAGRAPH_GAP, _MAX_LINE_GAP)
    parts = [words[0][0]]
    for gap, word in zip(gaps, words[1:], strict=True):
        if gap.ends_line:
            parts.append("\n\n" if gap.size > paragraph_gap else "\n")
        else:
            parts.append("\t" if gap.size > _CELL_GAP else " ")
        parts.append(word[0])
    text = _LIGATURE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), "".join(parts))
    return _join_broken_words(text)


def _gap(characters: Any, first: int, second: int) -> _Gap:
    a, b = pdfium.FS_RECTF(), pdfium.FS_RECTF()
    pdfium.FPDFText_GetLooseCharBox(characters, first, a)
    pdfium.FPDFText_GetLooseCharBox(characters, second, b)
    along = max(b.left - a.right, a.left - b.right)
    across = max(a.bottom - b.top, b.bottom - a.top)
    heights = (a.top - a.bottom, b.top - b.bottom)
    is_sideways = abs(math.sin(pdfium.FPDFText_GetCharAngle(characters, second))) > 0.9
    if is_sideways:
        along, across = across, along
        heights = (a.right - a.left, b.right - b.left)
    height = max(*heights, 1)
    if across > -min(heights) / 2:  # they overlap by less than half
        return _Gap(True, across / height)
    return _Gap(False, along / height)


def _join_broken_words(text: str) -> str:
    """A hyphen before a capital or a digit is the word's own, as in Anglo-Saxon."""
    first, *rest = text.split(_BROKEN_WORD)
    return first + "".join(part if part[:1].islower() else f"-{part}" for part in rest)


def _filled_fields(form: Any, page: Any) -> Iterator[str]:
    for number in range(pdfium.FPDFPage_GetAnnotCount(page) if form else 0):
        field = pdfium.FPDFPage_GetAnnot(page, number)
        value = _field_text(pdfium.FPDFAnnot_GetFormFieldValue, form, field).strip()
        can_be_ticked = pdfium.FPDFAnnot_GetFormFieldType(form, field) in _TICKED_FIELDS
        if value and (not can_be_ticked or pdfium.FPDFAnnot_IsChecked(form, field)):
            label = _field_text(pdfium.FPDFAnnot_GetFormFieldAlternateName, form, field)
            name = label or _field_text(pdfium.FPDFAnnot_GetFormFieldName, form, field)
            yield f"{name}: {value}"
        pdfium.FPDFPage_CloseAnnot(field)


def _field_text(getter: Any, form: Any, field: Any) -> str:
    size = getter(form, field, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(form, field, ctypes.cast(buffer, ctypes.POINTER(pdfium.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")
