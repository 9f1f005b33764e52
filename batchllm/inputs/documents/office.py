"""What Word and PowerPoint files share."""

from typing import Literal

import office_oxide
from selectolax.lexbor import LexborHTMLParser

from batchllm.inputs.documents.formats import broken, encrypted

# An encrypted file is not a zip but a compound file, as .doc is, with a stream of this name.
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_ENCRYPTED_STREAM = "EncryptedPackage".encode("utf-16-le")


def open_office(data: bytes, kind: Literal["docx", "pptx"]) -> office_oxide.Document:
    if data.startswith(_COMPOUND_FILE):
        raise encrypted() if _ENCRYPTED_STREAM in data else broken(f".{kind}")
    return office_oxide.Document.from_bytes(data, kind)


def as_html(document: office_oxide.Document) -> LexborHTMLParser:
    page = LexborHTMLParser(document.to_html())
    # Pictures' descriptions, which Office makes up and no reader sees.
    page.strip_tags(["figcaption"])
    return page
