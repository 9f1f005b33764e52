"""Bytes that may name their own character set, as text."""

import codecs

import webencodings

from batchllm.inputs.documents.formats import UnreadableError


def decode(data: bytes, declared: str | None, encoding: str) -> str:
    """By the byte order mark, else as declared, else as `encoding`. Nothing is guessed."""
    charset = _charset(declared)
    try:
        text: str = webencodings.decode(data, charset or _python_charset(encoding), "strict")[0]
    except UnicodeError as error:
        if charset:
            raise UnreadableError(
                f"the text is not the {charset.name.upper()} that the file says it is. "
                "Correct the file's charset, or save it again in that one."
            ) from error
        raise UnreadableError(
            f"this is not {encoding.upper()} text, and names no known charset. Save it as UTF-8, "
            "or name its encoding under `inputs`, as in `encoding: cp1252`."
        ) from error
    return text


def _charset(label: str | None) -> webencodings.Encoding | None:
    # Programs write "us-ascii" when they were told nothing.
    if not label or label.lower() in ("us-ascii", "ascii"):
        return None
    # Browsers read some labels as a larger set, such as Latin-1 as Windows-1252.
    charset = webencodings.lookup(label)
    if charset and charset.name == "gbk":
        return _python_charset("gb18030")  # one such set that webencodings leaves out
    if charset and charset.name != "replacement":
        return charset
    try:
        "".encode(label)  # refuses codecs that are not for text
    except (LookupError, ValueError):
        return None
    return _python_charset(label)


def _python_charset(name: str) -> webencodings.Encoding:
    codec = codecs.lookup(name)
    return webencodings.Encoding(codec.name, codec)
