"""Images, through a model's projector."""

import ctypes
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp import mtmd_cpp

from batchllm.engine.llama import library
from batchllm.engine.llama.model import Model, load_failure
from batchllm.engine.llama.takeover import Takeover
from batchllm.errors import ModelError, RowError
from batchllm.records import Image

_HUGE = 6000  # pixels along an edge


@dataclass(frozen=True)
class Picture:
    """An image with the tokens that the model puts around and between its tiles."""

    image: Image
    data: bytes = field(repr=False)
    cells: int
    positions: int
    largest_block: int  # tokens that must go into one batch

    def stand_ins(self) -> list[int]:
        """Negative token ids that are equal for equal images, so that prefix sharing sees them."""
        number = int.from_bytes(hashlib.sha256(self.image.key.encode()).digest()[:7])
        return [-1 - number] * self.cells


def _decoded(image: Image, data: bytes) -> Any:
    from batchllm.engine import pictures  # only jobs with images pay for Pillow's import

    if image.page is None:
        return pictures.decode(data, image.name)
    return pictures.render(data, image.page, image.name)


def _read(image: Image) -> bytes:
    try:
        offset, size = image.extent or (0, -1)
        with Path(image.path).open("rb") as file:
            file.seek(offset)
            data = file.read(size)
    except OSError as error:
        raise RowError("image", f"cannot read {image.path}: {error.strerror}") from error
    if hashlib.sha256(data).hexdigest() != image.digest:
        raise RowError("image", f"{image.path} changed during the run; run the job again")
    return data


class Projector:
    def __init__(
        self,
        path: str,
        model: Model,
        threads: int,
        batch_tokens: int,
        on_gpu: bool = True,
        takeover: Takeover | None = None,
    ) -> None:
        mtmd_cpp.mtmd_helper_log_set(library.log, ctypes.c_void_p())
        params: Any = mtmd_cpp.mtmd_context_params_default()
        params.use_gpu, params.n_threads = on_gpu and bool(model.devices), threads
        params.device = model.devices[0] if params.use_gpu else None
        params.warmup = params.print_timings = False
        if takeover:
            takeover.attach(params)
        with library.captured_log() as log:
            self._handle: Any = mtmd_cpp.mtmd_init_from_file(
                os.fsencode(path), model.handle, params
            )
        if not self._handle:
            raise load_failure(f"the projector {path}", log)
        if not mtmd_cpp.mtmd_support_vision(self._handle):
            raise ModelError(f"{path} is not a projector for images. Check `mmproj`.")
        self._batch_tokens = batch_tokens
        self.open = lru_cache(maxsize=8)(self._open)
        self._read_pdf = lru_cache(maxsize=1)(_read)  # its pages come one after another

    @property
    def needs_one_batch(self) -> bool:
        """Whether an image's tokens attend to each other in both directions."""
        return bool(mtmd_cpp.mtmd_decode_use_non_causal(self._handle, None))

    def largest_block(self) -> int:
        """The most tokens that any image puts into one batch. Larger images are scaled down."""
        sizes = [(_HUGE, _HUGE * short // 24) for short in range(1, 25)]
        # Edges are rounded to whole patches, so a shape between these may take a few more.
        return max(self._count(size)[2] for size in sizes) * 9 // 8

    def _count(self, size: tuple[int, int]) -> tuple[int, int, int]:
        """An image's cells, its positions, and the tokens that cannot be split."""
        with self._chunks(size, None) as chunks:
            parts = range(mtmd_cpp.mtmd_input_chunks_size(chunks) if self.needs_one_batch else 0)
            tiles = (mtmd_cpp.mtmd_input_chunks_get(chunks, index) for index in parts)
            return (
                mtmd_cpp.mtmd_helper_get_n_tokens(chunks),
                mtmd_cpp.mtmd_helper_get_n_pos(chunks),
                max(map(mtmd_cpp.mtmd_input_chunk_get_n_tokens, tiles), default=0),
            )

    def _open(self, image: Image) -> Picture:
        data = _read(image) if image.page is None else self._read_pdf(image._replace(page=None))
        # Pixels take many times the file's size, so they are decoded again when their turn comes.
        return Picture(image, data, *self._count(_decoded(image, data).size))

    def compute(self, picture: Picture, context: Any, slot: int, position: int) -> int:
        """Encode a picture into a slot's cache. Returns llama_decode's status."""
        after = ctypes.pointer(llama_cpp.llama_pos())
        start: Any = position
        sequence_id: Any = slot
        pixels = _decoded(picture.image, picture.data)
        with self._chunks(pixels.size, pixels.tobytes()) as chunks:
            status: int = mtmd_cpp.mtmd_helper_eval_chunks(
                self._handle, context, chunks, start, sequence_id, self._batch_tokens, False, after
            )
        return status

    def close(self) -> None:
        mtmd_cpp.mtmd_free(self._handle)

    @contextmanager
    def _chunks(self, size: tuple[int, int], rgb: bytes | None) -> Iterator[Any]:
        """Without pixels, the chunks are only good for counting."""
        with ExitStack() as cleanup:
            pixels: Any = ctypes.cast(rgb, ctypes.POINTER(ctypes.c_uint8))  # type: ignore[arg-type]
            bitmap = mtmd_cpp.mtmd_bitmap_init(*size, pixels)
            cleanup.callback(mtmd_cpp.mtmd_bitmap_free, bitmap)
            chunks: Any = mtmd_cpp.mtmd_input_chunks_init()
            cleanup.callback(mtmd_cpp.mtmd_input_chunks_free, chunks)
            marker = mtmd_cpp.mtmd_default_marker()
            text = ctypes.pointer(mtmd_cpp.mtmd_input_text(marker, len(marker), False, True))
            bitmaps = (mtmd_cpp.mtmd_bitmap_p_ctypes * 1)(bitmap)
            if mtmd_cpp.mtmd_tokenize(self._handle, chunks, text, bitmaps, 1):
                raise RowError("image", "the model cannot take an image of {} by {}".format(*size))
            yield chunks
