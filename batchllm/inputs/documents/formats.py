"""One document's bytes to its text. A format's libraries are loaded when its first file comes."""

import re
from importlib import import_module
from typing import NamedTuple

# Each module has `read(data, encoding) -> Extracted`.
_MODULES = {
    ".pdf": "pdf",
    ".docx": "word",
    ".docm": "word",
    ".dotx": "word",
    ".pptx": "slides",
    ".pptm": "slides",
    ".ppsx": "slides",
    ".html": "html",
    ".htm": "html",
    ".xhtml": "html",
    ".eml": "mail",
}
SUFFIXES: frozenset[str] = frozenset(_MODULES)

_LINE_ENDS = re.compile("\r\n?|[\v\f\x85\u2028\u2029]")
# Control characters, soft hyphens, byte order marks and non-characters.
_UNPRINTED = re.compile("[\0-\x08\x0e-\x1f\x7f-\x9f\xad\ufeff\ufffe\uffff]")


class Extracted(NamedTuple):
    text: str
    pages: list[str] | None = None


class UnreadableError(ValueError):
    """Its message gives the cause and the fix, and holds nothing from the file."""


def extract(data: bytes, suffix: str, encoding: str) -> Extracted:
    """`encoding` is for HTML and mail that do not say what theirs is."""
    if not data or data.isspace():
        return Extracted("", [] if suffix == ".pdf" else None)
    module = import_module(f"{__package__}.{_MODULES[suffix]}")
    try:
        text, pages = module.read(data, encoding)
    except (UnreadableError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own, which may quote the file
        raise broken(suffix) from error
    if pages is None:
        return Extracted(_clean(text))
    pages = [_clean(page) for page in pages]
    return Extracted("\n\n".join(filter(None, pages)), pages)


def broken(suffix: str) -> UnreadableError:
    return UnreadableError(
        f"the file is broken, or is not a {suffix} file. Copy or save it again, or give it the "
        "suffix of its real format."
    )


def encrypted() -> UnreadableError:
    return UnreadableError("the file is encrypted. Save a copy with no password or protection.")


def _clean(text: str) -> str:
    # Joins the halves of surrogate pairs, and replaces those that are alone.
    text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    text = _UNPRINTED.sub("", _LINE_ENDS.sub("\n", text))
    return text.rstrip().lstrip("\n")
