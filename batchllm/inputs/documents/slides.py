"""PowerPoint files, through office_oxide."""

from selectolax.lexbor import LexborHTMLParser

from batchllm.inputs.documents.formats import Extracted, broken
from batchllm.inputs.documents.office import office_html
from batchllm.inputs.documents.plain_text import plain_text

# What office_oxide writes between slides, before notes, and in place of a broken slide.
_NEXT_SLIDE = "<hr />"
_NOTES = '<aside class="speaker-notes">'
_BROKEN_SLIDE = '[unreadable slide "/'


def read(data: bytes, encoding: str) -> Extracted:
    html = office_html(data, "pptx").replace(_NOTES, f"{_NOTES}Notes:")
    slides = [plain_text(LexborHTMLParser(slide).body) for slide in html.split(_NEXT_SLIDE)]
    if any(_BROKEN_SLIDE in slide for slide in slides):
        raise broken(".pptx")
    return Extracted("\n\n---\n\n".join(filter(None, slides)))
