"""Mail, through Python's email package."""

import base64
import codecs
import email
import email.policy
from email.errors import MissingHeaderBodySeparatorDefect, MultipartInvariantViolationDefect
from email.headerregistry import HeaderRegistry
from email.message import EmailMessage
from pathlib import PurePath
from typing import Any

from batchllm.inputs.documents.charsets import decode
from batchllm.inputs.documents.formats import SUFFIXES, Extracted, UnreadableError, broken, extract
from batchllm.inputs.documents.html import page_text

_HEADERS = ("From", "To", "Cc", "Date", "Subject")
# Decodes a header and no more. Parsed strictly, odd addresses, dates and boundaries are lost.
_AS_WRITTEN = email.policy.default.clone(header_factory=HeaderRegistry(use_default_map=False))
_SEALED = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")
_DAMAGE = (MissingHeaderBodySeparatorDefect, MultipartInvariantViolationDefect)
_TEXT_SUFFIXES = (".txt", ".md", ".csv")


def read(data: bytes, encoding: str) -> Extracted:
    message = _parse(data)
    if not any(name in message for name in (*_HEADERS, "Content-Type")):
        raise broken(".eml")
    return Extracted(_message_text(message, encoding))


def _parse(data: bytes) -> EmailMessage:
    data = data.removeprefix(codecs.BOM_UTF8).lstrip()
    return email.message_from_bytes(data, policy=_AS_WRITTEN)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text.strip("\r\n") for text in texts if text.strip())


def _message_text(message: EmailMessage, encoding: str) -> str:
    headers = [
        f"{wanted}: {' '.join(_AS_WRITTEN.header_fetch_parse(name, value).split())}"
        for wanted in _HEADERS
        for name, value in message.raw_items()
        if name.lower() == wanted.lower() and value.strip()
    ]
    return _paragraphs("\n".join(headers), _part_text(message, encoding))


def _part_text(part: Any, encoding: str) -> str:
    kind = part.get_content_type()
    if kind in _SEALED:
        raise UnreadableError(
            "the mail is encrypted or sealed. Open it in a mail program, and save a plain copy."
        )
    if kind in ("message/rfc822", "message/global"):
        return _paragraphs("Forwarded message:", _message_text(_forwarded(part), encoding))
    if part.is_multipart():
        if kind == "multipart/alternative":
            return _best_alternative(part.get_payload(), encoding)
        return _paragraphs(*(_part_text(child, encoding) for child in part.get_payload()))
    if _has_lost_parts(part):
        raise broken(".eml")
    if part.get_filename() or part.get_content_disposition() == "attachment":
        return _attachment_text(part, encoding)
    # A multipart whose boundary is missing is one text.
    if kind in ("text/plain", "text/html", "text/enriched") or kind.startswith("multipart/"):
        return _body_text(part, encoding)
    return ""


def _has_lost_parts(part: Any) -> bool:
    """After a damaged header or boundary, the email package takes the raw rest for the body."""
    is_damaged = any(isinstance(defect, _DAMAGE) for defect in part.defects)
    return is_damaged and b"content-type:" in part.get_payload(decode=True).lower()


def _forwarded(part: Any) -> EmailMessage:
    message: EmailMessage = part.get_payload(0)
    # The standard forbids this, so the email package does not undo it. Some programs do it.
    if part.get("Content-Transfer-Encoding", "").lower() == "base64" and not message.keys():
        return _parse(base64.b64decode(str(message.get_payload())))
    return message


def _body_text(part: Any, encoding: str) -> str:
    data, charset = part.get_payload(decode=True), part.get_content_charset()
    if part.get_content_type() == "text/html":
        return page_text(data, charset, encoding)
    return decode(data, charset, encoding)


def _best_alternative(parts: list[Any], encoding: str) -> str:
    """The last is the richest, unless it is a stub, such as "see the other version"."""
    texts, errors = [], []
    for part in parts:
        try:
            texts.append(_part_text(part, encoding))
        except UnreadableError as error:
            errors.append(error)
    if errors and not any(texts):
        raise errors[0]
    most = max((len(text.split()) for text in texts), default=0)
    return next((text for text in reversed(texts) if len(text.split()) >= most / 2), "")


def _attachment_text(part: Any, encoding: str) -> str:
    name = " ".join((part.get_filename() or part.get_content_type()).split())
    suffix = PurePath(name).suffix.lower()
    try:
        if part.get_content_type() in ("text/plain", "text/html") or suffix in _TEXT_SUFFIXES:
            text = _body_text(part, encoding)
        elif suffix in SUFFIXES:
            text = extract(part.get_payload(decode=True), suffix, encoding).text
        else:
            text = ""
    except UnreadableError:
        return f"Attachment: {name} (not readable)"
    return _paragraphs(f"Attachment: {name}", text)
