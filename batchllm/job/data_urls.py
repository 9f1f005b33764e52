"""The bytes of an image that a message holds as a data URL. No other URL or path is ever opened."""

import base64
from typing import Any
from urllib.parse import unquote_to_bytes

from batchllm.errors import RowError
from batchllm.inputs.images import MAX_IMAGE_BYTES


def image_bytes(url: Any, name: str) -> bytes:
    # Errors do not quote the URL, which may hold a token.
    if not isinstance(url, str) or url[:5].lower() != "data:":
        raise RowError(
            "image",
            f"{name} is not a data URL, and a row's URLs and paths are never opened. Write it as "
            "data:image/png;base64,..., or name a column of files under `images`",
        )
    header, _, payload = url.partition(",")
    data = unquote_to_bytes(payload.encode(errors="replace"))
    if header.lower().endswith(";base64"):
        try:
            data = base64.b64decode(data + b"==", altchars=b"-_")  # padding is often left out
        except ValueError as error:
            raise RowError("image", f"{name} is not valid base64") from error
    if len(data) > MAX_IMAGE_BYTES:
        raise RowError("image", f"{name} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
    return data
