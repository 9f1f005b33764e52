"""llama.cpp's own converter, for all that batchllm's small one leaves alone."""

from importlib.util import find_spec

INSTALL = "In batchllm's folder, run: pip install '.[convert]'"


def is_installed() -> bool:
    return all(map(find_spec, ("torch", "transformers", "sentencepiece", "pip")))
