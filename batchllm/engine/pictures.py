"""An image file's pixels as a viewer shows them: upright, opaque, and 8-bit RGB."""

import io
import warnings

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageStat

from batchllm.errors import RowError

MAX_PIXELS = 120_000_000
# Named, because Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "PPM")
_NEARLY_WHITE = 224


def decode(data: bytes, name: str) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if (pages := _pages(image)) > 1:
                raise RowError("image", f"{name} has {pages} pages; save each as a file of its own")
            return _opaque(_with_8_bits(_upright(image)))
    except Image.DecompressionBombError as error:
        limit = f"{MAX_PIXELS // 10**6} million pixels"
        raise RowError("image", f"{name} is over the limit of {limit}; scale it down") from error
    except (RowError, MemoryError):
        raise
    except Exception as error:  # each decoder has errors of its own
        kinds = "JPEG, PNG, WebP, TIFF, GIF, BMP or AVIF"
        raise RowError("image", f"{name} is not a whole {kinds} image") from error


def render(pdf: bytes, page: int, name: str) -> Image.Image:
    from batchllm.inputs.documents.pdf import render_page

    try:
        return _opaque(render_page(pdf, page))
    except ValueError as error:
        raise RowError("image", f"{name} cannot be shown: {error}") from error


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # which turns a TIFF already
    # Pillow would write the other tags anew, and fail on those that cameras get wrong.
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    bare = image.copy()
    bare.info = {key: value for key, value in image.info.items() if key == "transparency"}
    bare.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(bare)


def _pages(image: Image.Image) -> int:
    """A TIFF file may also hold previews, which are marked as such."""
    if image.format != "TIFF":
        return 1
    subfile_type, pages = 254, 0
    for index in reversed(range(getattr(image, "n_frames", 1))):
        image.seek(index)
        pages += not image.getexif().get(subfile_type, 0) & 1
    return pages


def _with_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deeper values, which turns a scan white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    # A sensor seldom fills its 16 bits, so the brightest value says how many are in use.
    bits = int(max(values.max(), 1)).bit_length()
    white = 1 if image.mode == "F" and values.max() <= 1 else 2 ** max(8, bits) - 1
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    """On white, unless all that is visible is white too."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    visible = ImageStat.Stat(image.convert("L"), image.getchannel("A"))
    is_white = visible.count[0] > 0 and visible.extrema[0][0] >= _NEARLY_WHITE
    background = Image.new("RGBA", image.size, "black" if is_white else "white")
    return Image.alpha_composite(background, image).convert("RGB")
