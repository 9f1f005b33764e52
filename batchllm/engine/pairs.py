"""A query and a document to the tokens that a reranker scores."""

import re
from datetime import datetime

from batchllm.engine.llama.chat_template import Message
from batchllm.engine.llama.model import Model
from batchllm.engine.llama.vision import Picture
from batchllm.engine.prompts import Prompt, PromptEncoder, Spans
from batchllm.engine.sequence import Block
from batchllm.records import Settings

_PLACEHOLDER = re.compile(r"\{(query|document)\}")


class PairEncoder(PromptEncoder):
    """The messages are the query and the document."""

    def __init__(self, model: Model, settings: Settings, today: datetime) -> None:
        self._layout = model.rerank_template  # a decoder has one
        super().__init__(model, settings, today, written=self._layout)
        self._second_text_offset = model.second_text_offset

    def _encode(self, messages: list[Message], spans: Spans, pictures: list[Picture]) -> Prompt:
        query, document = self._texts(messages, spans)
        if not self._layout:
            return self._paired(self._text_tokens(query), self._text_tokens(document))
        texts = {"query": query, "document": document}
        return _whole(self._text_tokens(_PLACEHOLDER.sub(lambda m: texts[m[1]], self._layout)))

    def encode_within(
        self, limit: int, messages: list[Message], spans: Spans, pictures: list[Picture]
    ) -> Prompt | None:
        """A cross-encoder's longer text loses its end, as under transformers' `longest_first`."""
        if self._layout:
            return super().encode_within(limit, messages, spans, pictures)
        query, document = map(self._text_tokens, self._texts(messages, spans))
        room = limit - len(self._paired([], []).tokens)
        shorter, longer = sorted((query, document), key=len)
        del shorter[room // 2 :]
        del longer[room - len(shorter) :]
        return self._paired(query, document)

    def _texts(self, messages: list[Message], spans: Spans) -> list[str]:
        return [self._defused(m, index, spans)["content"] for index, m in enumerate(messages)]

    def _paired(self, query: list[int], document: list[int]) -> Prompt:
        before, after = self._vocabulary.frame
        second = [*self._vocabulary.pair_separator, *document, *after]
        return _whole([*before, *query, *after, *(t + self._second_text_offset for t in second)])


def _whole(tokens: list[int]) -> Prompt:
    return Prompt(tokens, (Block(0, len(tokens)),))
