"""Documents' texts as they were first extracted. Another library version would change answers.

A text is encrypted with a key that comes from its file. So the output folder shows no more than
`keep` lets into the results, and damage is noticed.
"""

import hashlib
import json
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from batchllm.disk import replacing

_NONCE_BYTES = 12


class Texts:
    def __init__(self, folders: list[Path], scratch: Path | None = None) -> None:
        """It reads from all the folders, and writes to the last."""
        self._folders, self._scratch = folders, scratch

    def get(self, secret: str) -> dict[str, Any] | None:
        from cryptography.exceptions import InvalidTag

        for folder in reversed(self._folders):
            with suppress(FileNotFoundError, InvalidTag, ValueError):
                data = _path(folder, secret).read_bytes()
                packed = _cipher(secret).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None)
                return dict(json.loads(zlib.decompress(packed)))
        return None

    def put(self, secret: str, entry: dict[str, Any]) -> None:
        nonce, packed = os.urandom(_NONCE_BYTES), zlib.compress(json.dumps(entry).encode(), 1)
        with replacing(_path(self._folders[-1], secret), self._scratch) as temporary:
            temporary.write_bytes(nonce + _cipher(secret).encrypt(nonce, packed, None))


def _path(folder: Path, secret: str) -> Path:
    name = hashlib.sha256(secret.encode()).hexdigest()[:32]
    return folder / name[:2] / name[2:]


def _cipher(secret: str) -> Any:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM(bytes.fromhex(secret))
