"""A PDF page as text. PDFium gives the words in order, and the gaps between them show where
lines, paragraphs and table cells end."""

import math
import re
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple

from pypdfium2 import raw as pdfium

# Gaps, in heights of a line.
_CELL_GAP = 1.1
_PARAGRAPH_GAP = 0.35  # on top of the page's usual gap between lines
_MAX_LINE_GAP = 1.5  # more than double spacing leaves
_BROKEN_WORD = "\x02"  # PDFium's mark for a hyphen and the line end after it
_WORD = re.compile(r"\S+")
_LIGATURE = re.compile("[\ufb00-\ufb06]")


class _Word(NamedTuple):
    text: str
    first_box: Any  # of its first character
    last_box: Any
    is_sideways: bool


class _Gap(NamedTuple):
    ends_line: bool
    size: float


def page_text(page: Any) -> str:
    with closing(page.get_textpage()) as text_page:
        words = list(_words(text_page.raw))
    if not words:
        return ""
    gaps = [_gap(a.last_box, b.first_box, b.is_sideways) for a, b in pairwise(words)]
    line_gaps = sorted(gap.size for gap in gaps if gap.ends_line) or [0]
    paragraph_gap = min(line_gaps[len(line_gaps) // 4] + _PARAGRAPH_GAP, _MAX_LINE_GAP)
    parts = [words[0].text]
    for gap, word in zip(gaps, words[1:], strict=True):
        if gap.ends_line:
            parts.append("\n\n" if gap.size > paragraph_gap else "\n")
        else:
            parts.append("\t" if gap.size > _CELL_GAP else " ")
        parts.append(word.text)
    text = _LIGATURE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), "".join(parts))
    return _join_broken_words(text)


def _words(characters: Any) -> Iterator[_Word]:
    # One by one, as the page's whole text leaves some out and would not match their boxes.
    count = pdfium.FPDFText_CountChars(characters)
    codes = [pdfium.FPDFText_GetUnicode(characters, at) for at in range(count)]
    text = "".join([chr(code) if code <= sys.maxunicode else "\ufffd" for code in codes])
    for match in _WORD.finditer(text):
        start, end = match.span()
        is_sideways = abs(math.sin(pdfium.FPDFText_GetCharAngle(characters, start))) > 0.9
        first_box = last_box = _box(characters, start)
        # PDFium may put nothing between cells of one character, so 1 and 2 would read as 12.
        if match[0].isdigit() or end - start == 2:
            for at in range(start + 1, end):
                box = _box(characters, at)
                if _gap(last_box, box, is_sideways).size > _CELL_GAP / 2:
                    yield _Word(text[start:at], first_box, last_box, is_sideways)
                    start, first_box = at, box
                last_box = box
        else:
            last_box = _box(characters, end - 1)
        yield _Word(text[start:end], first_box, last_box, is_sideways)


def _box(characters: Any, at: int) -> Any:
    box = pdfium.FS_RECTF()
    pdfium.FPDFText_GetLooseCharBox(characters, at, box)
    return box


def _gap(a: Any, b: Any, is_sideways: bool) -> _Gap:
    along = max(b.left - a.right, a.left - b.right)
    across = max(a.bottom - b.top, b.bottom - a.top)
    heights = (a.top - a.bottom, b.top - b.bottom)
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
