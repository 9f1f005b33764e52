"""Which files a job's `inputs` stand for."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, Protocol

from batchllm.errors import InputError, did_you_mean
from batchllm.exported import Exported
from batchllm.inputs import folders, remote, remote_listing
from batchllm.inputs.documents.formats import SUFFIXES
from batchllm.inputs.files import InputFile, InputOptions
from batchllm.inputs.remote_objects import RemoteObject
from batchllm.layout import OutputLayout
from batchllm.texts import path_as_text


class OwnFile(NamedTuple):
    """Part of the job, such as its examples. It is no input, even where it lies among them."""

    path: str  # or a glob
    sheet: str | None = None


class Inputs(Protocol):
    """A job's spec, as far as it says what to read."""

    output: str | None
    accumulate: bool

    @property
    def inputs(self) -> Sequence[InputOptions]: ...

    @property
    def own_files(self) -> Sequence[OwnFile]: ...


def pattern_of(entry: InputOptions) -> Path:
    if entry.url:
        return _path_for(remote.shown(entry.url))
    return Path(os.path.normpath(Path(entry.folder, os.path.expanduser(entry.path))))


def _path_for(url: str) -> Path:
    """One that is on no disk."""
    return Path("/", url)


def find_files(spec: Inputs) -> list[InputFile]:
    """Each file once, by name within each entry of `inputs`."""
    files: dict[object, InputFile] = {}
    finder = _Finder(spec)
    for entry in spec.inputs:
        if entry.table is not None:
            kind = "rows" if isinstance(entry.table, list) else "table"
            files[id(entry)] = InputFile(Path(), entry.path, kind, entry, Path(entry.folder))
            continue
        found = list(finder.remote_files(entry) if entry.url else finder.local_files(entry))
        for file in found:
            place = file.remote.url if file.remote else finder.real_path(str(file.path))
            files.setdefault((place, entry.sheet), file)
        if not found and not spec.accumulate:
            pattern = remote.shown(entry.url) if entry.url else pattern_of(entry)
            raise InputError(f"No input file matches {pattern}.{_similar(pattern_of(entry))}")
    return list(files.values())


class _Finder:
    """It works on strings where it can, as pathlib takes a second for 10,000 files."""

    def __init__(self, spec: Inputs) -> None:
        self._is_an_inbox = spec.accumulate
        self._layout = OutputLayout(Path(spec.output).resolve()) if spec.output else None
        self._exported = Exported(self._layout) if self._layout else None
        self._real_folder, self.real_path = cache(os.path.realpath), cache(self._resolved)
        self._urls: dict[str, list[str]] = {}  # by name
        self._own_sheets = {
            self.real_path(path): file.sheet for file in spec.own_files for path in paths_of(file)
        }

    def _resolved(self, path: str) -> str:
        if os.path.islink(path):
            return os.path.realpath(path)
        folder, name = os.path.split(path)
        return os.path.join(self._real_folder(folder), name)

    def local_files(self, entry: InputOptions) -> Iterator[InputFile]:
        pattern, start = pattern_of(entry), Path(entry.folder)
        is_a_folder = pattern.is_dir()
        paths = [p for p in _candidates(entry, pattern) if self._is_an_input(p, entry, pattern)]
        if is_a_folder:
            paths.sort(key=lambda path: path.parts)
        is_delta = is_a_folder and (pattern / "_delta_log").is_dir()
        kinds = folders.sort_out(
            folders.Found(str(pattern), paths, is_a_folder, is_delta), entry, _has_json_lines
        )
        is_relative = not os.path.isabs(os.path.expanduser(entry.path))
        relative = cache(lambda folder: os.path.relpath(folder, start))
        for path, kind in kinds.items():
            folder, base = os.path.split(path)
            name = os.path.normpath(f"{relative(folder)}/{base}") if is_relative else str(path)
            name = path_as_text(name)
            yield self._described(path, name, kind, entry, pattern if is_a_folder else None, start)

    def _is_an_input(self, path: Path, entry: InputOptions, pattern: Path) -> bool:
        if not os.path.isfile(path):
            if not path.exists() and (entry.files is not None or path.is_symlink()):
                raise InputError(f"{path} is gone, or is a broken link. Restore it, or remove it.")
            return False
        real = self.real_path(str(path))
        # A workbook may hold both the examples and the rows.
        if real in self._own_sheets and path != pattern:
            return entry.sheet not in (None, self._own_sheets[real])
        if not self._layout or not self._exported:
            return True
        if real.startswith(str(self._layout.output)) and self._layout.hides(Path(real), pattern):
            return False
        return not (self._exported.is_any and _is_an_export(path, self._exported))

    def remote_files(self, entry: InputOptions) -> Iterator[InputFile]:
        assert entry.url
        listed, root_url, is_a_folder = remote_listing.list_objects(entry.url)
        root, objects = _path_for(remote.shown(root_url)), dict[Path, RemoteObject]()
        frozen = None if entry.files is None else set(entry.files)
        for name, found in listed.items():
            is_later = frozen is not None and str(root / name) not in frozen
            if not (is_later or folders.is_a_marker(root / name) or self._was_uploaded(found)):
                objects[root / name] = found
        if gone := (frozen or set()) - set(map(str, objects)):
            url = min(gone).removeprefix("/").replace(":/", "://", 1)
            raise InputError(f"{url} is gone. Restore it, or submit the job again.")

        def has_json_lines(path: Path) -> bool:
            found = objects[path]
            return bool(found.remembered("lines", lambda: folders.has_json_lines(found.open)))

        is_delta = is_a_folder and any(name.startswith("_delta_log/") for name in listed)
        place = folders.Found(remote.shown(entry.url), list(objects), is_a_folder, is_delta)
        bucket = Path(*root.parts[:3])
        for path, kind in folders.sort_out(place, entry, has_json_lines).items():
            found, folder = objects[path], root if is_a_folder else None
            start = root if kind == "documents" else bucket
            yield self._described(path, self._name_of(found), kind, entry, folder, start, found)

    def _was_uploaded(self, found: RemoteObject) -> bool:
        if not self._exported or not self._exported.was_uploaded_to(found.url):
            return False
        if not self._exported.is_object(found.url, found.version):
            raise _changed_export(found.name)
        return True

    def _name_of(self, found: RemoteObject) -> str:
        """URLs that differ only in their queries are told apart by a number."""
        urls = self._urls.setdefault(found.name, [])
        if found.url not in urls:
            urls.append(found.url)
        return found.name if found.url == urls[0] else f"{found.name}#{urls.index(found.url) + 1}"

    def _described(
        self,
        path: Path,
        name: str,
        kind: str,
        entry: InputOptions,
        folder: Path | None,
        start: Path,
        found: RemoteObject | None = None,
    ) -> InputFile:
        """`folder` is the one that the entry names, if any."""
        if not kind:
            raise InputError(
                f"{name}: cannot tell the format from the extension. Name it, as in "
                f"`inputs: {{path: '{remote.shown(entry.path)}', format: csv}}`; "
                "`format: documents` makes each file one row."
            )
        if kind == "documents":
            file = InputFile(path, name, kind, entry, folder or start, remote=found)
            if folders.suffix_of(path) in SUFFIXES:
                file.new_readings.add("documents are read as their text, without markup")
            return file
        partition = folders.partition_columns(path, start)
        file = InputFile(
            path, name, kind, entry, path.parent, partition, self._is_an_inbox, remote=found
        )
        if folder and not entry.format:
            file.new_readings.add(
                "a folder of data files gives their rows, and not a row for each file"
            )
        if partition:
            file.new_readings.add("folders such as lang=de give a column")
        return file


def paths_of(file: OwnFile) -> list[str]:
    if os.path.isdir(pattern := file.path):
        return list(map(str, folders.walk(Path(pattern))))
    return [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)


def _has_json_lines(path: Path) -> bool:
    return folders.has_json_lines(lambda: path.open("rb"))


def refuse_missing_inboxes(spec: Inputs) -> None:
    """An empty inbox is no error, but one that is not there is a typo or a disk not mounted."""
    for entry in spec.inputs:
        if entry.table is not None or entry.files is not None or pattern_of(entry).exists():
            continue
        if entry.url:
            if spec.accumulate:
                remote_listing.refuse_missing_bucket(entry.url)
            continue
        parts = Path(os.path.expanduser(entry.path)).parts
        fixed = list(takewhile(lambda part: not glob.has_magic(part), parts))
        folder = Path(os.path.normpath(Path(entry.folder, *fixed)))
        is_a_file = folders.format_of(folder) or (entry.format and folder.suffix)
        folder = folder.parent if len(fixed) == len(parts) and is_a_file else folder
        if not folder.is_dir():
            raise InputError(
                f"There is no folder {folder}.{_similar(folder)} Create it, or mend `inputs`."
            )


def _similar(path: Path) -> str:
    return did_you_mean(
        path.name, os.listdir(path.parent) if os.access(path.parent, os.R_OK) else []
    )


def _is_an_export(path: Path, exported: Exported) -> bool:
    with suppress(FileNotFoundError):  # its reader will notice
        if exported.is_unchanged(path.resolve()):
            return True
    if exported.was_written_to(path.resolve()):
        raise _changed_export(path)
    return False


def _changed_export(name: object) -> InputError:
    return InputError(
        f"{name} is among the inputs, but it is an export of this job that has changed since. "
        "Move it away, or rename it if it is meant as an input."
    )


def _candidates(entry: InputOptions, pattern: Path) -> Iterator[Path]:
    if entry.files is not None:
        return map(Path, entry.files)
    if pattern.is_dir():
        return folders.walk(pattern)
    if pattern.is_file():
        paths = [pattern]
    elif os.path.lexists(pattern):
        raise InputError(f"{pattern} is a pipe or a broken link. Inputs must be regular files.")
    else:
        names = glob.glob(os.path.expanduser(entry.path), root_dir=entry.folder, recursive=True)
        paths = [Path(os.path.normpath(os.path.join(entry.folder, n))) for n in sorted(names)]
    return (path for path in paths if not folders.is_a_marker(path))
