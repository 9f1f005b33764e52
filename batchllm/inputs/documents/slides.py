"""PowerPoint files, through office_oxide."""

from batchllm.inputs.documents.formats import Extracted
from batchllm.inputs.documents.office import as_html, open_office
from batchllm.inputs.documents.plain_text import plain_text


def read(data: bytes, encoding: str) -> Extracted:
    return Extracted(plain_text(as_html(open_office(data, "pptx")).body))
