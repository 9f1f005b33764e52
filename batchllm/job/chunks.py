"""The `chunks` filter. It counts characters, so that every model sees the same chunks."""

from semantic_text_splitter import TextSplitter


def chunks(text: str, size: int, overlap: int = 0) -> list[str]:
    """Cuts between paragraphs where it can, else between sentences, words or characters."""
    if type(size) is not int or type(overlap) is not int or not 0 <= overlap < size:
        raise ValueError(
            "`chunks` takes a size and a smaller overlap, as in chunks(4000, overlap=200)"
        )
    pieces = TextSplitter(size, overlap=overlap, trim=False).chunks(text)
    return [piece for piece in pieces if not piece.isspace()]
