"""The images that rows point to, each known by its content."""

import hashlib
import json
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from batchllm.disk import replacing
from batchllm.inputs import remote
from batchllm.inputs.files import InputFile
from batchllm.inputs.folders import COMPRESSION
from batchllm.inputs.remote_objects import RemoteObject
from batchllm.inputs.text import open_bytes
from batchllm.records import Image, RowBatch

MAX_IMAGE_BYTES = 64 << 20


class ImageFinder:
    def __init__(
        self, files: list[InputFile], columns: list[str], scratch: Path, lasting: Path | None
    ) -> None:
        """With `lasting`, PDFs and remote images are copied there, to outlast their inbox."""
        self._files = {file.name: file for file in files}
        self._columns, self._scratch, self._lasting = columns, scratch, lasting
        self._at_path = lru_cache(maxsize=100_000)(_image_at)
        self._at_url = lru_cache(maxsize=100_000)(self._fetched)

    def with_images(self, batch: RowBatch, are_kept: bool) -> RowBatch:
        """A kept row already knows its image files, which may have gone since."""
        batch.images = batch.images or [{} for _ in batch.rows]
        for row, source, known in zip(batch.rows, batch.sources, batch.images, strict=True):
            for column in self._columns:
                value = row.get(column)
                values = _as_list(value)
                are_paths = all(isinstance(item, str) for item in values)
                if not value or (are_paths and column in known):
                    continue
                try:
                    if are_kept and column == "pages" and row.keys() == {"path", "text", "pages"}:
                        raise ValueError("the PDF left the inbox before the job had `images`")
                    known[column] = self._images(column, values, self._files.get(source))
                except ValueError as error:
                    known[column] = str(error)
        return batch

    def _images(self, column: str, values: list[Any], file: InputFile | None) -> list[Image]:
        if not file or file.format != "documents":
            return [self._image(value, file) for value in values]
        if column == "pages":
            whole = self._pdf(file)
            return [whole._replace(page=page) for page in range(len(values))]
        if file.remote:
            return [self._remote_image(file.remote)]
        return [self._image(value, file) for value in values]

    def _pdf(self, file: InputFile) -> Image:
        if not (file.remote or self._lasting or file.path.suffix.lower() in COMPRESSION):
            return _image_at(file.path, None)
        with open_bytes(file) as stream:
            return self._copy(stream.read(), file.path.name)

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
        digest = hashlib.sha256(value).hexdigest()
        path = self._scratch / f"image-{digest[:32]}"
        if not path.exists():
            path.write_bytes(value)
        return Image(str(path), digest)

    def _fetched(self, url: str) -> Image:
        try:
            return self._remote_image(RemoteObject.at(url))
        except remote.NotThereError:
            raise ValueError(f"there is no image {remote.shown(url)[:200]}") from None

    def _remote_image(self, source: RemoteObject) -> Image:
        _check_size(source.name, source.size or 0, MAX_IMAGE_BYTES)
        with source.open() as stream:
            return self._copy(stream.read(), source.name.rpartition("/")[2])

    def _copy(self, data: bytes, name: str) -> Image:
        """Messages show its path, so that ends in the file's own name."""
        digest, ending = hashlib.sha256(data).hexdigest(), re.sub(r"[^\w.-]", "_", name)[-40:]
        path = (self._lasting or self._scratch) / f"{digest[:32]}-{ending}"
        if not path.exists():
            with replacing(path, self._scratch) as temporary:
                temporary.write_bytes(data)
        return Image(str(path), digest)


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
