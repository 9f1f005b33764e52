"""The images that rows point to, each known by its content."""

import hashlib
import json
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from batchllm.inputs import remote
from batchllm.inputs.files import InputFile
from batchllm.inputs.remote_objects import RemoteObject
from batchllm.records import Image, RowBatch

MAX_IMAGE_BYTES = 64 << 20


class ImageFinder:
    def __init__(self, files: list[InputFile], columns: list[str], scratch: Path) -> None:
        self._files = {file.name: file for file in files}
        self._columns, self._scratch = columns, scratch
        self._at_path = lru_cache(maxsize=100_000)(_image_at)
        self._at_url = lru_cache(maxsize=100_000)(self._fetched)

    def with_images(self, batch: RowBatch) -> RowBatch:
        """A kept row already knows its image files, which may have gone since."""
        batch.images = batch.images or [{} for _ in batch.rows]
        for row, source, known in zip(batch.rows, batch.sources, batch.images, strict=True):
            for column in self._columns:
                value = row.get(column)
                values = _as_list(value)
                are_paths = all(isinstance(item, str) for item in values)
                if value and not (are_paths and self._is_known(known.get(column), source)):
                    try:
                        known[column] = self._images(column, values, self._files.get(source))
                    except ValueError as error:
                        known[column] = str(error)
        return batch

    def _is_known(self, images: list[Image] | str | None, source: str) -> bool:
        """A remote image's copy has gone with the scratch folder of the run that kept the row."""
        file = self._files.get(source)
        return images is not None and not (file and file.remote)

    def _images(self, column: str, values: list[Any], file: InputFile | None) -> list[Image]:
        if not file or file.format != "documents":
            return [self._image(value, file) for value in values]
        if column == "pages":
            whole = self._copy(file.remote, None) if file.remote else _image_at(file.path, None)
            return [whole._replace(page=page) for page in range(len(values))]
        if file.remote:
            return [self._copy(file.remote, MAX_IMAGE_BYTES)]
        return [self._image(value, file) for value in values]

    def _image(self, value: Any, file: InputFile | None) -> Image:
        if isinstance(value, dict):  # as the datasets library stores images
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str) and remote.is_url(value):
            raise ValueError("a row's URL is never fetched. Give the image's path or its bytes")
        if isinstance(value, str) and file and file.remote:
            return self._at_url(_beside(file.remote, value))
        if isinstance(value, str):
            return self._at_path((file.folder if file else Path()) / Path(value).expanduser())
        if not isinstance(value, bytes):
            raise ValueError(
                f"expected an image's path or bytes, not a value of type {type(value).__name__}"
            )
        return self._of_bytes(value)

    def _of_bytes(self, data: bytes) -> Image:
        digest = hashlib.sha256(data).hexdigest()
        path = self._scratch / f"image-{digest[:32]}"
        if not path.exists():
            path.write_bytes(data)
        return Image(str(path), digest)

    def _fetched(self, url: str) -> Image:
        try:
            return self._copy(RemoteObject.at(url), MAX_IMAGE_BYTES)
        except remote.NotThereError:
            raise ValueError(f"there is no image {remote.shown(url)[:200]}") from None

    def _copy(self, source: RemoteObject, limit: int | None) -> Image:
        _check_size(source.name, source.size or 0, limit)
        with source.open() as stream:
            return self._of_bytes(stream.read())


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith('["'):  # a CSV file holds a list as JSON
        with suppress(ValueError):
            return list(json.loads(value))
    return value if isinstance(value, list) else [value]


def _beside(source: RemoteObject, path: str) -> str:
    """A remote file's rows may name only what is in its own folder."""
    parts = [part for part in path.split("/") if part != "."]
    if {"", ".."} & set(parts) or "\\" in path:
        raise ValueError(f"{path[:200]} is not in the folder of {source.name}")
    if remote.is_http(source.url):
        return "/".join([source.url.partition("?")[0].rpartition("/")[0], *map(quote, parts)])
    return "/".join([source.url.rpartition("/")[0], *parts])


def _check_size(name: object, size: int, limit: int | None) -> None:
    if limit and size > limit:
        raise ValueError(f"{name} is larger than the limit of {limit >> 20} MiB")


def _image_at(path: Path, limit: int | None = MAX_IMAGE_BYTES) -> Image:
    try:
        if not path.is_file():
            raise ValueError(f"there is no image file {str(path)[:200]}")
        _check_size(path, path.stat().st_size, limit)
        with path.open("rb") as file:
            return Image(str(path), hashlib.file_digest(file, "sha256").hexdigest())
    except OSError as error:
        raise ValueError(f"cannot read {str(path)[:200]}: {error.strerror}") from error
