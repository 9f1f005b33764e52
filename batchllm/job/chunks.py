"""The `chunks` filter. It counts characters, so that every model sees the same chunks."""

from semantic_text_splitter import TextSplitter

_WINDOW_CHUNKS = 8  # given a whole text, the splitter can take quadratic time


def chunks(text: str, size: int, overlap: int = 0) -> list[str]:
    """Cuts between paragraphs where it can, else between sentences, words or characters."""
    if type(size) is not int or type(overlap) is not int or not 0 <= overlap < size:
        raise ValueError(
            "`chunks` takes a size and a smaller overlap, as in chunks(4000, overlap=200)"
        )
    splitter, window = TextSplitter(size, overlap=overlap, trim=False), _WINDOW_CHUNKS * size
    pieces, start = list[str](), 0
    while start + window < len(text):
        # The window has cut its last chunk short, so the next one starts with that.
        *whole, (last, _) = splitter.chunk_indices(text[start : start + window])
        pieces += (piece for _, piece in whole)
        start += last
    pieces += splitter.chunks(text[start:])
    return [piece for piece in pieces if not piece.isspace()]
