"""Calls to stores behind URLs, through fsspec: retried, and with no credential in any message."""

import logging
import os
import re
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from batchllm.errors import InputError

T = TypeVar("T")
_EXTRAS = {"s3": "s3", "gs": "gcs", "hf": "", "https": "", "http": ""}  # by scheme
_WAITS = (0.2, 1, 3, 8)  # seconds before each further try
_OWN_RETRIES = {"s3": 1, "https": 0, "http": 0}  # none, as each library counts: `call` retries
_SILENT_SECONDS = 60
_TRY_AGAIN = (408, 425, 429)  # and all of 5xx
# A password may hold a slash, but digits up to a slash are a port.
_LOGIN = re.compile(r"(?<=://)([^/\s]*|[^/:@\s]*:(?!\d+/)[^@\s]*)@")
_VARIABLES = ("AWS_", "HF_", "GOOGLE_", "FSSPEC_", "STORAGE_EMULATOR_")
_VERSION_FIELDS = ("ETag", "generation", "blob_id", "xet_hash", "Last-Modified")


class NotThereError(InputError):
    """The store has answered that there is no such object."""


def is_url(text: str | Path) -> bool:
    """Also after pathlib has taken one of its two slashes."""
    return bool(re.match(r"[A-Za-z][\w+]+:/", str(text)))


def is_http(url: str) -> bool:
    return url.startswith(("http:", "https:"))


def shown(url: str) -> str:
    """Without a login, and without a query, which may be a signature. A path stays as it is."""
    url = _LOGIN.sub("", url, count=1)
    return re.split(r"[?#]", url)[0] if is_http(url) else url


def checked(url: str) -> str:
    scheme, separator, _ = url.partition("://")
    if not separator or scheme not in _EXTRAS:
        raise InputError(
            f"{shown(url)}: a URL starts with s3://, gs://, hf://datasets/ or https://."
        )
    if not is_http(url) and shown(url) != url:
        raise InputError(
            f"{shown(url)}: a login does not belong in this URL. Give it as you do to the store's "
            "own tools, as in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return url


def _variables() -> tuple[tuple[str, str], ...]:
    return tuple(pair for pair in os.environ.items() if pair[0].startswith(_VARIABLES))


@cache
def _file_system(scheme: str, _variables: tuple[tuple[str, str], ...]) -> Any:
    """A notebook that sets other credentials gets a new one."""
    import fsspec

    for name in ("fsspec", "s3fs", "gcsfs"):  # they would log their errors, with whole URLs
        logging.getLogger(name).propagate = False
        logging.getLogger(name).addHandler(logging.NullHandler())
    try:
        store = fsspec.filesystem(scheme, skip_instance_cache=True, **_options(scheme))
    except ImportError:
        raise InputError(
            f"{scheme}:// needs an extra. In batchllm's folder, run: "
            f"pip install '.[{_EXTRAS[scheme]}]'"
        ) from None
    if scheme in _OWN_RETRIES:
        store.retries = _OWN_RETRIES[scheme]
    return store


def limit_hub_timeout() -> None:
    """Mirrors advise one of decades, which overflows in the hub's HTTP library."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 7 * 86400)


def _options(scheme: str) -> dict[str, Any]:
    if scheme == "hf":
        limit_hub_timeout()
        return {}
    if scheme == "gs":
        return {"use_listings_cache": False}
    if scheme == "s3":
        from botocore.session import Session
        from fsspec.config import conf

        # With no credentials anywhere, a public bucket can still be read.
        has_login = {"key", "profile", "anon"} & conf.get("s3", {}).keys()
        is_anonymous = not has_login and Session().get_credentials() is None
        return {"use_listings_cache": False} | ({"anon": True} if is_anonymous else {})
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
    return {
        # `trust_env` reads ~/.netrc and the proxy variables.
        "client_kwargs": {"trust_env": True, "timeout": timeout},
        "headers": {"Accept-Encoding": "identity"},  # or a range would be one of packed bytes
        "encoded": True,  # a signature holds only for the URL as it is spelled
    }


def call(url: str, doing: str, action: Callable[[Any], T]) -> T:
    """Run `action` on the URL's file system. `doing` is a verb for the error message."""
    scheme, waits = checked(url).partition(":")[0], iter(_WAITS)
    while True:
        try:
            return action(_file_system(scheme, _variables()))
        except InputError:
            raise
        except Exception as error:  # each store's library has errors of its own
            # fsspec says "not found" for whatever fails over HTTP, with the truth as its cause.
            hides_cause = isinstance(error, FileNotFoundError) and is_http(url)
            cause = error.__cause__ if hides_cause and error.__cause__ else error
            if not _may_pass(cause) or (wait := next(waits, None)) is None:
                raise _explained(url, doing, cause) from None
        time.sleep(wait)


def _status(error: BaseException) -> int | None:
    """The HTTP status, as aiohttp, the hub's client or gcsfs has it."""
    code = getattr(error, "status", None)
    code = code or getattr(getattr(error, "response", None), "status_code", None)
    code = code or getattr(error, "code", None)
    return code if isinstance(code, int) and code >= 400 else None


def _may_pass(error: BaseException) -> bool:
    if status := _status(error):
        return status >= 500 or status in _TRY_AGAIN
    return not isinstance(error, FileNotFoundError | PermissionError | ValueError)


def _explained(url: str, doing: str, error: BaseException) -> InputError:
    start, status = f"Cannot {doing} {shown(url)}", _status(error)
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return NotThereError(f"{start}: it is not there, or is hidden from these credentials.")
    is_denied = isinstance(error, PermissionError) or status in (401, 403)
    advice = "Check the credentials." if is_denied else "Check the URL, or try again later."
    cause = f"HTTP status {status}" if status else _without_secrets(str(error), url)
    return InputError(f"{start}: {cause.rstrip('.') or type(error).__name__}. {advice}")


def _without_secrets(message: str, url: str) -> str:
    message = re.sub(r"https?://[^\s'\"]+", lambda found: shown(found[0]), message)
    secrets = [value for name, value in _variables() if re.search(r"KEY|SECRET|TOKEN$", name)]
    secrets += [*_LOGIN.findall(url), url.partition("?")[2]]
    for secret in filter(None, map(str.strip, secrets)):
        message = message.replace(secret, "…")
    return message.partition("\n")[0][:300]


def details_of(url: str) -> dict[str, Any]:
    # The hub's file system would answer from its last listing.
    afresh = {"refresh": True, "expand_info": True} if url.startswith("hf:") else {}
    return call(url, "read", lambda store: dict(store.info(url, **afresh)))


def version_in(details: dict[str, Any]) -> str:
    """Differs whenever the object does. Empty if its server does not tell."""
    tag = next((details[name] for name in _VERSION_FIELDS if details.get(name)), None)
    return f"{details['size']}-{tag}" if tag else ""


def version_of(url: str) -> str | None:
    """None if there is no such object."""
    try:
        return version_in(details_of(url))
    except NotThereError:
        return None


def upload(local: Path, url: str) -> None:
    """A store shows an object only once it is whole."""
    put = _commit if url.startswith("hf:") else lambda store, *paths: store.put_file(*paths)
    call(url, "write", lambda store: put(store, str(local), url))


def _commit(hub: Any, local: str, url: str) -> None:
    """The hub's `put_file` would commit what it has when it is interrupted."""
    from huggingface_hub import HfApi

    place = hub.resolve_path(url)
    HfApi().upload_file(
        path_or_fileobj=local,
        path_in_repo=place.path_in_repo,
        repo_id=place.repo_id,
        repo_type=place.repo_type,
        revision=place.revision,
    )
