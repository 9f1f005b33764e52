"""Text to tokens and back."""

import ctypes
import unicodedata
import warnings
from functools import cached_property
from typing import TYPE_CHECKING, Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_NOT_TEXT = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_ANCHOR = "\x02"  # a character that merges with no other


def ends_a_word(piece: bytes) -> bool:
    """Whether a word is over where this follows. Part of a character may be part of a letter."""
    first = piece.decode(errors="replace")[:1]
    return not first.isalnum() and first != "\ufffd" and not unicodedata.combining(first or " ")


class Vocabulary:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._pieces: dict[int, bytes] = {}
        self.size: int = llama_cpp.llama_vocab_n_tokens(handle)
        self.bos: int = llama_cpp.llama_vocab_bos(handle)
        self.eos: int = llama_cpp.llama_vocab_eos(handle)
        self.adds_bos: bool = llama_cpp.llama_vocab_get_add_bos(handle)

        read = llama_cpp.llama_vocab_get_attr
        normal = llama_cpp.LLAMA_TOKEN_ATTR_NORMAL
        special = {t: a for t in range(self.size) if (a := read(handle, t)) != normal}
        self.control_tokens = {self.text(t): t for t, a in special.items() if a & _NOT_TEXT}
        self.control_tokens.pop("", None)
        # llama.cpp matches these in any text. Some are markers, and some are runs of spaces.
        user_defined = llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
        self.added_tokens = {self.text(t): t for t, a in special.items() if a & user_defined}
        self.special_tokens = self.added_tokens | self.control_tokens
        self.silent = frozenset(self.control_tokens.values())
        self.strips_left = {t for t, a in special.items() if a & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP}
        candidates = {*special, self.eos, llama_cpp.llama_vocab_eot(handle)}
        self.end_tokens = frozenset(
            token for token in candidates if llama_cpp.llama_vocab_is_eog(handle, token)
        )
        count = ctypes.c_int32()
        suppressed: Any = llama_cpp.llama_vocab_get_suppress_tokens(handle, ctypes.pointer(count))
        self.suppressed: list[int] = suppressed[: count.value] if count.value else []

    def text(self, token: int) -> str:
        """How a special token is written in a prompt."""
        if token < 0:
            return ""
        return str(llama_cpp.llama_vocab_get_text(self._handle, token), errors="replace")

    def tokenize(self, text: str, *, control: bool = False, frame: bool = False) -> list[int]:
        """`control` reads control tokens as such; `frame` adds the model's start and end tokens."""
        data = text.encode()
        count = -(len(data) + 8)
        while count < 0:
            tokens = (llama_cpp.llama_token * -count)()
            count = llama_cpp.llama_tokenize(
                self._handle, data, len(data), tokens, len(tokens), frame, control
            )
        return tokens[:count]

    def tokenize_within(self, text: str, *, control: bool = False) -> list[int]:
        """As a part of a longer text, so without the space that SentencePiece starts with."""
        if not self.starts_with_a_space:
            return self.tokenize(text, control=control)
        anchor = self.tokenize(_ANCHOR)
        return self.tokenize(_ANCHOR + text, control=control)[len(anchor) :]

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character."""
        if (known := self._pieces.get(token)) is None:
            length = -64
            while length < 0:
                buffer = ctypes.create_string_buffer(-length)
                length = llama_cpp.llama_token_to_piece(
                    self._handle, token, buffer, len(buffer), 0, True
                )
            known = self._pieces[token] = buffer.raw[:length]
        return known

    @cached_property
    def starts_with_a_space(self) -> bool:
        """SentencePiece puts one before a text, so such a model has learnt to start with one."""
        return b"".join(map(self.piece, self.tokenize("a"))).startswith(b" ")

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens that the model has before and after a text to embed."""
        plain, framed = self.tokenize("a"), self.tokenize("a", frame=True)
        start = framed.index(plain[0])
        return framed[:start], framed[start + len(plain) :]

    @cached_property
    def pair_separator(self) -> list[int]:
        """RoBERTa has a second end token between two texts, and BERT has none."""
        ends = llama_cpp.llama_vocab_get_add_eos(self._handle)
        separates = llama_cpp.llama_vocab_get_add_sep(self._handle)
        return [llama_cpp.llama_vocab_sep(self._handle)] if ends and separates else []

    @cached_property
    def word_enders(self) -> NDArray[np.float32]:
        """For each token, 1 if it starts with a space or punctuation, or ends the turn."""
        enders = np.array([ends_a_word(self.piece(t)) for t in range(self.size)], np.float32)
        enders[list(self.end_tokens)] = 1
        return enders

    @cached_property
    def guidance(self) -> "LLTokenizer":
        from llguidance.llamacpp import lltokenizer_from_vocab

        with warnings.catch_warnings(action="ignore"):  # it calls a deprecated binding
            return lltokenizer_from_vocab(self._handle, eos_token=sorted(self.end_tokens))
