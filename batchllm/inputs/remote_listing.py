"""The objects that a URL stands for: one, a folder's, or a glob's.

fsspec's own `glob` and `walk` pass over a folder that fails to list, whose rows would then leave
the results. Here that is an error.
"""

import glob
import mimetypes
import posixpath
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

from batchllm.errors import InputError
from batchllm.inputs import remote
from batchllm.inputs.folders import format_of
from batchllm.inputs.remote_objects import RemoteObject

Details = dict[str, Any]
_AT_ONCE = 16
_DEEPEST = 32  # a web server's folders may lead in a circle


class Listing(NamedTuple):
    objects: dict[str, RemoteObject]  # by their paths below the root
    root: str
    is_a_folder: bool


def root_of(url: str) -> tuple[str, list[str]]:
    """The folder before the first wildcard, and the patterns of the parts after it."""
    parts = _encoded(url).partition("?")[0].split("/") if remote.is_http(url) else url.split("/")
    fixed = [*parts[:3], *takewhile(lambda part: not glob.has_magic(part), parts[3:])]
    return "/".join(fixed).rstrip("/"), [part for part in parts[len(fixed) :] if part]


def list_objects(url: str) -> Listing:
    root, patterns = root_of(remote.checked(url))
    remote.call(url, "list", lambda store: store.invalidate_cache())
    may_be_one = not url.endswith("/") and "*" not in remote.shown(url)  # names have brackets too
    if may_be_one and (single := _single(_encoded(url))):
        folder, _, name = single.name.rstrip("/").rpartition("/")
        return Listing({_with_suffix(name, single.media_type): single}, folder, False)
    found = dict(_matches(root, patterns or ["**"]))
    for path in found:
        if (plain := posixpath.normpath(path)) != path and plain in found:
            raise InputError(
                f"{remote.shown(root)} has both {path} and {plain}, which are one path. Rename one."
            )
    objects = {path: found[path] for path in sorted(found, key=lambda path: path.split("/"))}
    return Listing(objects, root, not patterns)


def _with_suffix(name: str, media_type: str) -> str:
    """An address such as /pdf/2401.00001 does not tell its format, but its server does."""
    suffix = mimetypes.guess_extension(media_type) or ""
    is_told = not format_of(Path(name)) and format_of(Path(name + suffix)) not in ("", "text")
    return name + suffix if is_told else name


def _encoded(url: str) -> str:
    """As a browser sends a typed address."""
    return quote(url.partition("#")[0], safe="%/:=&?~+!$,;'@()*[]") if remote.is_http(url) else url


def _single(url: str) -> RemoteObject | None:
    try:
        details = remote.details_of(url)
    except remote.NotThereError:
        return None
    # A web server sends a folder's address on to the same with a slash.
    is_sent_on = remote.shown(details.get("url", "")) == f"{remote.shown(url)}/"
    is_a_file = details["type"] == "file" and not is_sent_on
    return RemoteObject.described(url, details) if is_a_file else None


def _matches(root: str, patterns: list[str]) -> Iterator[tuple[str, RemoteObject]]:
    found = [
        (path, details)
        for path, details in _files(root, patterns, is_root=True)
        if _fits(_plain(path, root).split("/"), [_plain(p, root) for p in patterns])
    ]
    if not remote.is_http(root):
        return ((path, RemoteObject.described(f"{root}/{path}", own)) for path, own in found)
    with ThreadPoolExecutor(_AT_ONCE) as pool:  # a page of links gives no sizes or versions
        objects = list(pool.map(RemoteObject.at, [f"{root}/{path}" for path, _ in found]))
    return zip([unquote(path) for path, _ in found], objects, strict=True)


def _plain(path: str, root: str) -> str:
    return unquote(path) if remote.is_http(root) else path


def _fits(parts: list[str], patterns: list[str]) -> bool:
    """As `glob` does: a wildcard matches no hidden name."""
    if not parts or not patterns:
        return not parts and not patterns
    is_hidden = parts[0].startswith(".") and not patterns[0].startswith(".")
    if patterns[0] == "**":
        rest = patterns[1:] or ["*"]
        return _fits(parts, rest) or (not is_hidden and _fits(parts[1:], patterns))
    return not is_hidden and fnmatchcase(parts[0], patterns[0]) and _fits(parts[1:], patterns[1:])


def _files(
    folder: str, patterns: list[str], is_root: bool = False, depth: int = 0
) -> Iterator[tuple[str, Details]]:
    """With their paths below the folder. It enters only the folders that the patterns allow."""
    if depth > _DEEPEST:
        raise InputError(f"{remote.shown(folder)} is over {_DEEPEST} folders deep. Use a glob.")
    is_any_depth = patterns[0] == "**"
    try:
        entries = _entries(folder, at_any_depth=is_any_depth)
    except remote.NotThereError:
        if not is_root:
            raise
        return
    for name, details in entries.items():
        if details["type"] == "file":
            yield name, details
        elif is_any_depth or (patterns[1:] and _fits([_plain(name, folder)], patterns[:1])):
            below = patterns if is_any_depth else patterns[1:]
            for path, own in _files(f"{folder}/{name}", below, depth=depth + 1):
                yield f"{name}/{path}", own


def _entries(folder: str, at_any_depth: bool) -> dict[str, Details]:
    if remote.is_http(folder):
        return _links(folder)

    def listed(store: Any) -> tuple[str, list[Details]]:
        start = store._strip_protocol(folder).rstrip("/") + "/"
        if at_any_depth:  # in pages of a thousand, however many folders there are
            return start, list(store.find(folder, detail=True).values())
        return start, store.ls(f"{folder}/", detail=True)

    start, found = remote.call(folder, "list", listed)
    # Consoles mark a folder by an empty object whose name ends in a slash.
    found = [own for own in found if own["type"] != "file" or not own["name"].endswith("/")]
    names = {own["name"].removeprefix(start).rstrip("/"): own for own in found}
    return {name: own for name, own in names.items() if name and own["name"].startswith(start)}


def _links(folder: str) -> dict[str, Details]:
    """Those of an index page that lead into its folder. fsspec's pattern misses some."""
    from selectolax.lexbor import LexborHTMLParser

    page = remote.call(folder, "list", lambda store: store.cat_file(f"{folder}/"))
    start = f"{remote.shown(folder)}/"
    links = (link.attributes["href"] or "" for link in LexborHTMLParser(page).css("a[href]"))
    names = (_encoded(urljoin(start, link.strip())).removeprefix(start) for link in links)
    return {
        name.rstrip("/"): {"type": "directory" if name.endswith("/") else "file"}
        for name in names
        if re.fullmatch(r"[^/?:]+/?", name)
    }


def refuse_missing_bucket(url: str) -> None:
    """A store has no empty folders, so under `accumulate` this is all that tells of a typo."""
    root = root_of(url)[0]
    if remote.is_http(url):
        remote.details_of(f"{root}/" if root_of(url)[1] else _encoded(url))
    else:
        remote.details_of("/".join(root.split("/")[: 5 if url.startswith("hf:") else 3]))
