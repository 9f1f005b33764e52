"""PDF, through PDFium: each page's text, or its picture."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import pypdfium2
from pypdfium2 import raw as pdfium

from batchllm.inputs.documents.formats import Extracted, UnreadableError, broken, encrypted
from batchllm.inputs.documents.pdf_layout import page_text

if TYPE_CHECKING:
    from PIL import Image

_PIXELS_A_POINT = 150 / 72
_MAX_PIXELS_A_SIDE = 2000
_LOCK = threading.Lock()  # PDFium crashes if two threads are in it
_TICKED_FIELDS = (pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON)


def read(data: bytes, encoding: str) -> Extracted:
    pages = []
    with _LOCK, closing(_open(data)) as document:
        for number in range(len(document)):
            with closing(document[number]) as page:
                fields = "\n".join(dict.fromkeys(_filled_fields(document.formenv, page)))
                pages.append(f"{page_text(page)}\n\n{fields}")
    return Extracted("", pages)


def render_page(data: bytes, page: int) -> "Image.Image":
    """The page as a viewer shows it. Pages count from 0."""
    with _LOCK, closing(_open(data)) as document:
        if not 0 <= page < len(document):
            raise ValueError(f"the PDF has no page {page + 1}: its last is {len(document)}")
        try:
            shown = document[page]
            # The renderer rounds up.
            scale = min(_PIXELS_A_POINT, (_MAX_PIXELS_A_SIDE - 0.5) / max(*shown.get_size(), 1))
            image: Image.Image = shown.render(scale=scale).to_pil().convert("RGB")
        except (pypdfium2.PdfiumError, ValueError) as error:
            raise broken(".pdf") from error
    return image


def _open(data: bytes) -> Any:
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        is_locked = error.err_code in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY)
        raise (encrypted() if is_locked else broken(".pdf")) from error
    if document.get_formtype() == pdfium.FORMTYPE_XFA_FULL:
        document.close()
        # Its one page only asks for another viewer.
        raise UnreadableError("the PDF is a dynamic XFA form. Print it to a PDF from Adobe Reader.")
    document.init_forms()
    pdfium.FPDF_RemoveFormFieldHighlight(document.formenv)
    return document


def _filled_fields(form: Any, page: Any) -> Iterator[str]:
    for number in range(pdfium.FPDFPage_GetAnnotCount(page) if form else 0):
        field = pdfium.FPDFPage_GetAnnot(page, number)
        value = _field_text(pdfium.FPDFAnnot_GetFormFieldValue, form, field).strip()
        can_be_ticked = pdfium.FPDFAnnot_GetFormFieldType(form, field) in _TICKED_FIELDS
        if value and (not can_be_ticked or pdfium.FPDFAnnot_IsChecked(form, field)):
            label = _field_text(pdfium.FPDFAnnot_GetFormFieldAlternateName, form, field)
            name = label or _field_text(pdfium.FPDFAnnot_GetFormFieldName, form, field)
            yield f"{name}: {value}"
        pdfium.FPDFPage_CloseAnnot(field)


def _field_text(getter: Any, form: Any, field: Any) -> str:
    size = getter(form, field, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(form, field, ctypes.cast(buffer, ctypes.POINTER(pdfium.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")
