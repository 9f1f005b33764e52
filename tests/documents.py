"""Small documents, made by other libraries than those that read them."""

import io


def saved(document):
    file = io.BytesIO()
    document.save(file)
    return file.getvalue()


def canvas(**options):
    from reportlab.pdfgen.canvas import Canvas

    return Canvas(io.BytesIO(), invariant=True, **options)


def pdf(pages, password=None):
    """A page a text, with its lines as they are. The font has only Western letters."""
    document = canvas(encrypt=password)
    for page in pages:
        lines = document.beginText(50, 790)
        lines.textLines(page)
        document.drawText(lines)
        document.showPage()
    return document.getpdfdata()


def scanned_pdf(images):
    """A page an image, which `render_page` gives back at about its own size."""
    from reportlab.lib.utils import ImageReader

    document = canvas()
    for image in images:
        size = [pixels * 72 / 150 for pixels in image.size]
        document.setPageSize(size)
        document.drawImage(ImageReader(image), 0, 0, *size)
        document.showPage()
    return document.getpdfdata()


def docx(paragraphs):
    from docx import Document

    document = Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    return saved(document)


def pptx(slides):
    from pptx import Presentation

    deck = Presentation()
    for text in slides:
        deck.slides.add_slide(deck.slide_layouts[5]).shapes.title.text = text
    return saved(deck)
