"""What only those can know who have a document: the keys to its stored text."""

import hashlib
from typing import Any


def content_hasher(suffix: str, encoding: str) -> Any:
    """For the file's bytes. Their plain SHA-256 would not do, as it is an image's name."""
    return hashlib.sha256(f"text of {suffix} in {encoding}\n".encode())


def version_secret(url: str, version: str, encoding: str) -> str:
    """For a remote object, whose bytes are not to be fetched again."""
    return hashlib.sha256(f"text of {url} at {version} in {encoding}".encode()).hexdigest()
