"""The converter's process. It takes the script's path, and then the script's arguments.

Nothing here may import `gguf` early: the converter needs the copy in its own source.
"""

import os
import runpy
import sys
import threading
import traceback
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from batchllm.errors import ModelError

_NEEDS_CODE = "it needs code from its repository, which batchllm never runs. Use a GGUF file of it"


def main() -> None:
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    del sys.argv[0]
    source = Path(sys.argv[0]).parent
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    try:
        _forbid_model_code()
        from batchllm.models.upstream import checks, corrections

        corrections.install()
        checks.install()
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        traceback.print_exc()
        sys.exit(_one_line(error))


def _end_with_the_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _forbid_model_code() -> None:
    """The converter passes trust_remote_code=True, and `auto_map` may point outside the folder."""
    from transformers import AutoConfig, AutoTokenizer, dynamic_module_utils

    def distrusting(load: Any, *arguments: Any, **options: Any) -> Any:
        return load(*arguments, **options | {"trust_remote_code": False})

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ModelError(_NEEDS_CODE)

    loader: Any
    for loader in (AutoConfig, AutoTokenizer):
        loader.from_pretrained = partial(distrusting, loader.from_pretrained)
    # Every other way to such code passes through these two.
    dynamic_module_utils.get_cached_module_file = refuse
    dynamic_module_utils.get_class_in_module = refuse


def _one_line(error: Exception) -> str:
    text = " ".join(str(error).split())
    # The libraries' own messages advise switching the protection off.
    if "trust_remote_code" in text or "weights_only" in text:
        return _NEEDS_CODE
    return text if isinstance(error, ModelError) else f"{type(error).__name__}: {text}"
