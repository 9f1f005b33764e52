"""What Word and PowerPoint files share."""

from typing import Literal

import office_oxide

from batchllm.inputs.documents.formats import broken, encrypted

# An encrypted file is not a zip but a compound file, as .doc is, with a stream of this name.
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_ENCRYPTED_STREAM = "EncryptedPackage".encode("utf-16-le")


def office_html(data: bytes, kind: Literal["docx", "pptx"]) -> str:
    if data.startswith(_COMPOUND_FILE):
        raise encrypted() if _ENCRYPTED_STREAM in data else broken(f".{kind}")
    html = office_oxide.Document.from_bytes(data, kind).to_html()
    # These hold pictures' descriptions, which Office makes up and does not show.
    return html.replace("<figcaption>", "<figcaption hidden>")
