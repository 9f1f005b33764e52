"""Web pages, through Lexbor, which builds the same tree as a browser."""

import re

from selectolax.lexbor import LexborHTMLParser
from w3lib.encoding import html_body_declared_encoding

from batchllm.inputs.documents.charsets import decode
from batchllm.inputs.documents.formats import Extracted, broken
from batchllm.inputs.documents.plain_text import plain_text

# How PDF, Office, RTF, gzip and image files start.
_OTHER_FORMATS = (
    b"%PDF-",
    b"PK\3\4",
    b"\xd0\xcf\x11\xe0",
    b"{\\rtf",
    b"\x1f\x8b",
    b"\x89PNG",
    b"\xff\xd8",
)
# XHTML may close these at once. As HTML, they would swallow the rest of the page.
_SELF_CLOSED = re.compile(r"<(?:script|style|title|textarea|iframe)(?:\s[^<>]*)?/>")


def read(data: bytes, encoding: str) -> Extracted:
    if data.startswith(_OTHER_FORMATS):
        raise broken(".html")
    return Extracted(page_text(data, None, encoding))


def page_text(data: bytes, charset: str | None, encoding: str) -> str:
    """`charset` is what came with the page, as in a mail. It outranks the page's own."""
    markup = decode(data, charset or html_body_declared_encoding(data), encoding)
    if markup.count("\0", 0, 200) > len(markup[:200]) // 4:
        raise broken(".html")
    page = LexborHTMLParser(_SELF_CLOSED.sub("", markup))
    body = plain_text(page.body)
    element = page.css_first("title:not(svg title)")
    title = " ".join(element.text().split()) if element else ""
    # A title alone is no text: such a page is filled by scripts.
    if not title or not body or body.partition("\n")[0] == title:
        return body
    return f"{title}\n\n{body}"
