"""The images that rows point to, each known by its content."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Any

from batchllm.inputs.files import InputFile
from batchllm.records import Image, RowBatch

MAX_IMAGE_BYTES = 64 << 20


class ImageFinder:
    def __init__(self, files: list[InputFile], columns: list[str], scratch: Path) -> None:
        self._folders = {file.name: file.folder for file in files}
        self._columns, self._scratch = columns, scratch
        self._at_path = lru_cache(maxsize=100_000)(_image_at)

    def with_images(self, batch: RowBatch) -> RowBatch:
        """A kept row already knows its image files, which may have gone since."""
        batch.images = batch.images or [{} for _ in batch.rows]
        for row, source, known in zip(batch.rows, batch.sources, batch.images, strict=True):
            for column in self._columns:
                value = row.get(column)
                values = value if isinstance(value, list) else [value]
                are_paths = all(isinstance(item, str) for item in values)
                if value and not (are_paths and column in known):
                    try:
                        known[column] = [self._image(item, source) for item in values]
                    except ValueError as error:
                        known[column] = str(error)
        return batch

    def _image(self, value: Any, source: str) -> Image:
        if isinstance(value, dict):  # as the datasets library stores images
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str):
            return self._at_path(self._folders.get(source, Path()) / Path(value).expanduser())
        if not isinstance(value, bytes):
            raise ValueError(
                f"expected an image's path or bytes, not a value of type {type(value).__name__}"
            )
        digest = hashlib.sha256(value).hexdigest()
        path = self._scratch / f"image-{digest[:32]}"
        if not path.exists():
            path.write_bytes(value)
        return Image(str(path), digest)


def _image_at(path: Path) -> Image:
    try:
        if not path.is_file():
            raise ValueError(f"there is no image file {str(path)[:200]}")
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
        with path.open("rb") as file:
            return Image(str(path), hashlib.file_digest(file, "sha256").hexdigest())
    except OSError as error:
        raise ValueError(f"cannot read {str(path)[:200]}: {error.strerror}") from error
