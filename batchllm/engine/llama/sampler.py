"""llama.cpp's sampler chain, for one sequence."""

import ctypes
import weakref
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from batchllm.records import Sampling

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
# Tokens over e^20 times less likely than the best are dropped first: most of the vocabulary.
_NEGLIGIBLE = 20


class Sampler:
    def __init__(self, sampling: Sampling, seed: int, vocabulary_size: int, length: int) -> None:
        steps = []
        if sampling.penalized:
            penalties = (
                sampling.repeat_penalty,
                sampling.frequency_penalty,
                sampling.presence_penalty,
            )
            steps.append(
                llama_cpp.llama_sampler_init_penalties(vocabulary_size, length, *penalties)
            )
        if sampling.temperature > 0:
            steps += [
                llama_cpp.llama_sampler_init_top_k(sampling.top_k),
                llama_cpp.llama_sampler_init_temp(sampling.temperature),
                llama_cpp.llama_sampler_init_top_p(sampling.top_p, 1),
                llama_cpp.llama_sampler_init_min_p(sampling.min_p, 1),
                llama_cpp.llama_sampler_init_dist(seed),
            ]
        else:
            steps.append(llama_cpp.llama_sampler_init_greedy())
        self._chain = llama_cpp.llama_sampler_chain_init(
            llama_cpp.llama_sampler_chain_default_params()
        )
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._chain)
        for step in steps:
            llama_cpp.llama_sampler_chain_add(self._chain, step)
        self._margin = _NEGLIGIBLE * sampling.temperature
        self._penalized: set[int] | None = set() if sampling.penalized else None

    def sample(self, logits: NDArray[np.float32], allowed: NDArray[np.intp] | None) -> int:
        kept = self._contenders(logits, allowed)
        candidates = np.zeros(len(kept), _CANDIDATE)
        candidates["id"], candidates["logit"] = kept, logits[kept]
        data = candidates.ctypes.data_as(llama_cpp.llama_token_data_p)
        array: Any = llama_cpp.llama_token_data_array(data, len(kept), -1, False)
        llama_cpp.llama_sampler_apply(self._chain, ctypes.pointer(array))
        return int(array.data[array.selected].id)

    def _contenders(
        self, logits: NDArray[np.float32], allowed: NDArray[np.intp] | None
    ) -> NDArray[np.intp]:
        """A penalty can move a token either way, so only the others set the bar or fall to it."""
        if self._penalized:
            logits = logits.copy()
            penalized = np.fromiter(self._penalized, np.intp)
            logits[penalized] = np.nan  # which `fmax` skips, and which is never below the bar
        if allowed is not None:
            logits = logits[allowed]
        kept = np.flatnonzero(~(logits < np.fmax.reduce(logits) - self._margin))
        return kept if allowed is None else allowed[kept]

    def accept(self, token: int) -> None:
        if self._penalized is not None:
            self._penalized.add(token)
        llama_cpp.llama_sampler_accept(self._chain, token)
