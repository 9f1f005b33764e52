"""Each format's text, from files that other libraries wrote."""

import base64
import io
import subprocess
import sys
import zipfile
from email.message import EmailMessage

import docx
import pptx
import pytest
from documents import canvas, pdf, saved, scanned_pdf
from documents import docx as word_file
from documents import pptx as slides_file
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from PIL import Image
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE
from reportlab.lib.pdfencrypt import StandardEncryption

from batchllm.inputs.documents import formats
from batchllm.inputs.documents.formats import UnreadableError, extract
from batchllm.inputs.documents.pdf import render_page

MARKUP_LIKE = "a_b * 2 <b> [c] #1 &amp; \\d"
W = nsdecls("w")


def text_of(data, suffix, encoding="utf-8"):
    return extract(data, suffix, encoding).text


def edited(package, changes):
    """A copy of an Office file. `changes` has a function for each part that is to differ."""
    source, copy = zipfile.ZipFile(io.BytesIO(package)), io.BytesIO()
    with zipfile.ZipFile(copy, "w") as target:
        for name in dict.fromkeys([*source.namelist(), *changes]):
            part = source.read(name) if name in source.namelist() else b""
            target.writestr(name, changes[name](part) if name in changes else part)
    return copy.getvalue()


def replacing(old, new):
    def change(part):
        assert old.encode() in part
        return part.replace(old.encode(), new.encode())

    return change


def picture():
    file = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(file, "png")
    file.seek(0)
    return file


def test_a_pdf_has_pages_with_paragraphs_and_whole_words():
    first = "The archive keeps corre-\nspondence in Anglo-\nSaxon script.\nCafé\n\n" + MARKUP_LIKE
    text, pages = extract(pdf([first, "", "The end"]), ".pdf", "utf-8")
    whole = "The archive keeps correspondence in Anglo-Saxon script.\nCafé\n\n" + MARKUP_LIKE
    assert pages == [whole, "", "The end"]
    assert text == f"{whole}\n\nThe end"


@pytest.mark.parametrize("sideways", [False, True])
def test_a_pdf_table_has_a_line_a_row(sideways):
    rows = [["Item name", "In", "Out"], ["Green tea", "1", "2"], ["Rye", "30", "4"]]
    document = canvas()
    if sideways:
        document.translate(500, 0)
        document.rotate(90)
        document.setPageRotation(90)
        document.setPageSize((842, 595))
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            document.drawString(50 + 100 * column, 400 - 15 * row, cell)
    assert text_of(document.getpdfdata(), ".pdf") == "\n".join(map("\t".join, rows))


def test_single_characters_that_stand_apart_are_not_joined():
    assert text_of(pdf(["a b\n1\n\n2"]), ".pdf").split() == ["a", "b", "1", "2"]


def test_filled_form_fields_are_read_and_drawn():
    def form(name):
        document = canvas()
        document.drawString(50, 800, "Application")
        document.acroForm.textfield(name="f1", tooltip="Name", value=name, x=50, y=700)
        document.acroForm.checkbox(name="agrees", checked=True, x=50, y=600)
        document.acroForm.checkbox(name="objects", checked=False, x=50, y=500)
        document.showPage()
        return document.getpdfdata()

    assert text_of(form("Archive"), ".pdf") == "Application\n\nName: Archive\nagrees: Yes"
    assert render_page(form("Archive"), 0).tobytes() != render_page(form(""), 0).tobytes()


def test_a_pdf_with_only_an_owners_password_opens():
    locked = pdf(["No copying"], StandardEncryption("", "owner", canCopy=0))
    assert text_of(locked, ".pdf") == "No copying"


def test_a_scan_has_no_text_and_its_pages_can_be_seen():
    scan = scanned_pdf([Image.new("RGB", (300, 200), colour) for colour in ("red", "blue")])
    assert extract(scan, ".pdf", "utf-8") == ("", ["", ""])
    page = render_page(scan, 1)
    assert (page.mode, page.size, page.getpixel((150, 100))) == ("RGB", (300, 200), (0, 0, 255))
    with pytest.raises(ValueError, match="no page 3: its last is 2"):
        render_page(scan, 2)
    with pytest.raises(ValueError, match="broken"):
        render_page(scan[:100], 0)


def test_a_huge_turned_page_is_drawn_upright_and_bounded():
    document = canvas(pagesize=(14000, 7000))
    document.setPageRotation(90)  # the page is stored 7000 wide, and shown turned to the right
    document.rect(0, 0, 1000, 1000, fill=1)
    page = render_page(document.getpdfdata(), 0)
    assert page.size == (2000, 1000)
    assert page.getpixel((20, 20)) == (0, 0, 0)
    assert page.getpixel((20, 980)) == (255, 255, 255)


def add_xml(document, xml):
    for element in list(parse_xml(f"<w:body {W}>{xml}</w:body>")):
        document.element.body.sectPr.addprevious(element)


def run(text):
    return f'<w:r><w:t xml:space="preserve">{text}</w:t></w:r>'


def test_word_text_is_what_the_page_shows():
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Letterhead"
    document.sections[0].footer.paragraphs[0].text = "Small print"
    document.add_heading("Minutes")
    document.add_paragraph(MARKUP_LIKE).add_run(" bold").bold = True
    document.add_picture(picture())._inline.docPr.set("descr", "A red square")
    for text, style in [("One", "List Number"), ("Two", "List Number"), ("Dot", "List Bullet")]:
        document.add_paragraph(text, style)
    table = document.add_table(3, 3)
    for (row, column), text in {(0, 0): "Item", (0, 1): "In", (0, 2): "Out", (2, 2): "4"}.items():
        table.cell(row, column).text = text
    table.cell(1, 0).merge(table.cell(2, 0)).text = "Green\ntea"
    table.cell(1, 1).text = "3"
    add_xml(
        document,
        f'<w:p>{run("It is ")}<w:del w:id="1" w:author="a"><w:r><w:delText>wrong</w:delText>'
        f'</w:r></w:del><w:ins w:id="2" w:author="a">{run("right")}</w:ins></w:p>'
        f"<w:sdt><w:sdtContent><w:p>{run('In a control')}</w:p></w:sdtContent></w:sdt>"
        '<w:p><w:r><w:pict><v:shape xmlns:v="urn:schemas-microsoft-com:vml"><v:textbox>'
        f"<w:txbxContent><w:p>{run('In a box')}</w:p></w:txbxContent>"
        "</v:textbox></v:shape></w:pict></w:r></w:p>",
    )
    header = document.add_section().header
    header.is_linked_to_previous = False
    header.paragraphs[0].text = "Letterhead"
    assert text_of(saved(document), ".docx").split("\n\n") == [
        "Letterhead",
        "Minutes",
        f"{MARKUP_LIKE} bold",
        "1. One\n2. Two",
        "- Dot",
        "Item | In | Out\nGreen tea | 3 |\n |  | 4",
        "It is right",
        "In a control",
        "In a box",
        "Small print",
    ]


def test_clauses_and_footnotes_have_their_numbers():
    document = docx.Document()
    for level, text in [(0, "Terms"), (1, "Pay"), (2, "Soon"), (0, "End"), (1, "Notice")]:
        number = f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="1"/></w:numPr>'
        add_xml(document, f"<w:p><w:pPr>{number}</w:pPr>{run(text)}</w:p>")
    add_xml(document, f'<w:p>{run("Signed")}<w:r><w:footnoteReference w:id="7"/></w:r></w:p>')
    levels = "".join(
        f'<w:lvl w:ilvl="{level}"><w:start w:val="1"/><w:numFmt w:val="{kind}"/>'
        f'<w:lvlText w:val="{label}"/></w:lvl>'
        for level, (kind, label) in enumerate(
            [("decimal", "%1."), ("decimal", "%1.%2"), ("lowerLetter", "(%3)")]
        )
    )
    relationships = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    changes = {
        "word/numbering.xml": lambda _: (
            f'<w:numbering {W}><w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
            '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num></w:numbering>'
        ),
        "word/footnotes.xml": lambda _: (
            f'<w:footnotes {W}><w:footnote w:id="7"><w:p>{run("In ink.")}</w:p></w:footnote>'
            "</w:footnotes>"
        ),
        "word/_rels/document.xml.rels": replacing(
            "</Relationships>",
            f'<Relationship Id="n" Type="{relationships}/footnotes" Target="footnotes.xml"/>'
            "</Relationships>",
        ),
    }
    assert text_of(edited(saved(document), changes), ".docx") == (
        "1. Terms\n  1.1 Pay\n    (a) Soon\n2. End\n  2.1 Notice\n\nSigned[1]\n\n[1] In ink."
    )


def test_an_old_word_form_shows_what_is_ticked():
    def box(ticked):
        return (
            '<w:r><w:fldChar w:fldCharType="begin"><w:ffData><w:checkBox>'
            f'<w:default w:val="{ticked}"/></w:checkBox></w:ffData></w:fldChar></w:r>'
            "<w:r><w:instrText>FORMCHECKBOX</w:instrText></w:r>"
            '<w:r><w:fldChar w:fldCharType="end"/></w:r>'
        )

    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Form"
    add_xml(document, f"<w:p>{box(1)}{run(' Urgent ')}{box(0)}{run(' Routine')}</w:p>")
    assert text_of(saved(document), ".docx") == "Form\n\n☒ Urgent ☐ Routine"


def test_slides_come_in_order_with_groups_tables_charts_and_notes():
    deck = pptx.Presentation(io.BytesIO(slides_file(["Second", "First"])))
    second, first = deck.slides
    deck.slides._sldIdLst.append(deck.slides._sldIdLst[0])
    inch = 914400
    group = first.shapes.add_group_shape()
    group.shapes.add_textbox(inch, 2 * inch, inch, inch).text = MARKUP_LIKE
    first.shapes.add_connector(1, 0, 3 * inch, inch, 3 * inch)
    first.shapes.add_picture(picture(), 0, 4 * inch)
    first.notes_slide.notes_text_frame.text = "Speak slowly"
    table = second.shapes.add_table(2, 2, inch, 2 * inch, inch, inch).table
    for cell, text in zip(table.iter_cells(), ["Item", "In", "Tea", "3"], strict=True):
        cell.text = text
    sales = CategoryChartData()
    sales.categories = ["May", "June"]
    sales.add_series("Sales", [5, 6])
    second.shapes.add_chart(XL_CHART_TYPE.LINE, inch, 4 * inch, inch, inch, sales)
    assert text_of(saved(deck), ".pptx").split("\n\n---\n\n") == [
        f"First\n\n{MARKUP_LIKE}\n\nNotes:\n\nSpeak slowly",
        "Second\n\nItem | In\nTea | 3\n\nCategories: May, June\n\nSales: 5, 6",
    ]


@pytest.mark.parametrize(
    ("suffix", "kind"),
    [
        (".docm", "ms-word.document.macroEnabled"),
        (".dotx", "openxmlformats-officedocument.wordprocessingml.template"),
        (".pptm", "ms-powerpoint.presentation.macroEnabled"),
        (".ppsx", "openxmlformats-officedocument.presentationml.slideshow"),
    ],
)
def test_relatives_of_the_office_formats(suffix, kind):
    if suffix.startswith(".d"):
        package, usual = word_file(["Words"]), "wordprocessingml.document"
    else:
        package, usual = slides_file(["Words"]), "presentationml.presentation"
    change = replacing(f"openxmlformats-officedocument.{usual}.main", f"{kind}.main")
    assert text_of(edited(package, {"[Content_Types].xml": change}), suffix) == "Words"


def test_a_file_that_a_document_refers_to_is_not_read(tmp_path):
    other = tmp_path / "other.txt"
    other.write_text("elsewhere")
    doctype = f'<!DOCTYPE x [<!ENTITY other SYSTEM "{other.as_uri()}">]>'

    def with_entity(part):
        return replacing("?>", f"?>{doctype}")(replacing("HERE", "Own &other;")(part))

    page = f'{doctype}<p>Own &other;<iframe src="{other.as_uri()}"></iframe>'
    for data, suffix in [
        (edited(word_file(["HERE"]), {"word/document.xml": with_entity}), ".docx"),
        (edited(slides_file(["HERE"]), {"ppt/slides/slide1.xml": with_entity}), ".pptx"),
        (page.encode(), ".xhtml"),
    ]:
        try:
            text = text_of(data, suffix)
        except UnreadableError as error:
            text = str(error)
        assert "elsewhere" not in text


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("<title>A &amp; B</title><h1>Top</h1><p>a<b>b</b>\n c&nbsp;d", "A & B\n\nTop\n\nab c d"),
        ("<title>Same</title><h1>Same</h1><svg><title>icon</title></svg>", "Same"),
        ("<title>An app</title><script>fill()</script>", ""),
        ("<style>p{}</style><!-- c -->a<p hidden>b<p style='DISPLAY: none'>c", "a"),
        ("<template>t</template><img src='data:image/png;base64,AAAA'>a&shy;b\x01", "ab"),
        ("<div>a</div><div>b<br>c</div><div><br></div><div>d</div>", "a\nb\nc\n\nd"),
        ("<pre>a  b\n  c</pre><blockquote>said<br>twice", "a  b\n  c\n\n> said\n> twice"),
        ("<ol start=3><li>a<ul><li>b</ul><li value=9><p>c<p>d</ol>", "3. a\n  - b\n9. c\n  d"),
        ("<ol type=I start=14><li>a<ol type=a start=27><li>b", "XIV. a\n  aa. b"),
        ("10<sup>6</sup> on the 2<sup>nd</sup>", "10^6 on the 2nd"),
        ("<select><option>a<option selected>b</select><button>c</button>", "b c"),
        (
            "<table><caption>Stock</caption><tr><th colspan=2>Item<th><th>In"
            "<tr><td rowspan=2>Tea<td><p>green<p>loose<td><td>3<tr><td>black<td><td>4</table>",
            "Stock\nItem |  | In\nTea | green loose | 3\n | black | 4",
        ),
        (
            "<table><tr><td>Menu<td><p>Story<table><tr><td>a<td>b</table></table>",
            "Menu\n\nStory\n\na | b",
        ),
        ('<head><script src="a.js"/><title/></head><body>XHTML</body>', "XHTML"),
        pytest.param("<font>" * 3000 + "deep", "deep", id="deep"),
    ],
)
def test_html_text_is_what_a_browser_shows(markup, text):
    assert text_of(markup.encode(), ".html") == text


@pytest.mark.parametrize(
    ("declaration", "written_as", "encoding", "text"),
    [
        ("", "utf-8", "utf-8", "Привет"),
        ("", "cp1251", "cp1251", "Привет"),
        ("<meta charset=koi8-r>", "koi8-r", "cp1251", "Привет"),
        ("<meta charset=koi8-r>", "utf-16", "cp1251", "Привет"),
        ("<meta charset=koi8-r>", "utf-8-sig", "cp1251", "Привет"),
        ("<!-- <meta charset=koi8-r> -->", "utf-8", "utf-8", "Привет"),
        ("<meta charset=utf-16>", "utf-8", "utf-8", "Привет"),
        ('<?xml version="1.0" encoding="koi8-r"?>', "koi8-r", "utf-8", "Привет"),
        ("<meta charset=iso-8859-1>", "cp1252", "utf-8", "“5 €”"),
        ("<meta charset=gb2312>", "gb18030", "utf-8", "朱镕基 😀"),
        ("<meta charset=shift_jis>", "cp932", "utf-8", "①日本"),
    ],
)
def test_html_is_decoded_by_mark_then_declaration_then_option(
    declaration, written_as, encoding, text
):
    assert text_of(f"{declaration}<p>{text}".encode(written_as), ".html", encoding) == text


def mail(plain, html=None, **options):
    message = EmailMessage()
    message["Subject"] = "Grüße"
    message.set_content(plain, **options)
    if html:
        message.add_alternative(html, subtype="html", **options)
    return message


def test_mail_has_its_headers_body_attachments_and_forwarded_messages():
    message = mail("See the café", "<p>See the <b>café</b>", charset="latin-1", cte="base64")
    message["To"] = "Büro <office@example.org>"
    message["From"] = "archive@example.org"
    message["Date"] = "Tue, 10 May 2005 11:26:39 -0600"
    message["Message-ID"] = "<1@example.org>"
    for name, data in [
        ("März.pdf", pdf(["In the PDF"])),
        ("cut.docx", b"PK"),
        ("logo.png", picture().read()),
        ("list.txt", b"a\r\nb"),
    ]:
        message.add_attachment(data, "application", "octet-stream", filename=name)
    message.add_attachment(mail("Earlier"))
    assert text_of(bytes(message), ".eml").split("\n\n") == [
        "From: archive@example.org\nTo: Büro <office@example.org>\n"
        "Date: Tue, 10 May 2005 11:26:39 -0600\nSubject: Grüße",
        "See the café",
        "Attachment: März.pdf",
        "In the PDF",
        "Attachment: cut.docx (not readable)",
        "Attachment: logo.png",
        "Attachment: list.txt",
        "a\nb",
        "Forwarded message:",
        "Subject: Grüße",
        "Earlier",
    ]


def test_the_real_body_is_taken_and_not_the_stub():
    real = "The meeting has moved to the reading room on the first floor."
    for message in [mail("Needs HTML.", f"<p>{real}"), mail(real, "<img src=a.png>")]:
        assert text_of(bytes(message), ".eml") == f"Subject: Grüße\n\n{real}"


def test_mail_that_bends_the_rules_is_read():
    data = "To: a@, <<b\nDate: soon\nSubject: Grüße\n\nCafé".encode()
    assert text_of(data, ".eml") == "To: a@, <<b\nDate: soon\nSubject: Grüße\n\nCafé"
    assert text_of(b"Subject: a\n\nCaf\xe9", ".eml", "cp1252") == "Subject: a\n\nCafé"
    unquoted = b"Content-Type: multipart/mixed; boundary=a=b\n\n--a=b\n\nPart\n--a=b--\n"
    assert text_of(unquoted, ".eml") == "Part"
    wrapper = b"Content-Type: message/rfc822\nContent-Transfer-Encoding: base64\n\n"
    wrapped = wrapper + base64.encodebytes(bytes(mail("Inside")))
    assert text_of(wrapped, ".eml") == "Forwarded message:\n\nSubject: Grüße\n\nInside"


def test_text_is_valid_unicode():
    data = b"Content-Type: text/plain; charset=utf-7\n\n" + "a\ud800b\0c\rd😀".encode("utf-7")
    assert text_of(data, ".eml") == "a\ufffdbc\nd😀"


def test_files_with_no_text_give_none():
    assert {text_of(b"", suffix) for suffix in formats.SUFFIXES} == {""}
    assert text_of(word_file(["", " "]), ".docx") == ""
    assert text_of(slides_file(["", ""]), ".pptx") == ""


def test_unreadable_files_say_why_and_quote_nothing():
    files = {
        ".pdf": pdf(["private"]),
        ".docx": word_file(["private"]),
        ".pptx": slides_file(["private", "private"]),
    }
    # The start of a compound file, and the name of one of its streams.
    compound = bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504)
    locked = compound + "EncryptedPackage".encode("utf-16-le")

    def halved(data):
        return data[: len(data) // 2]

    cases = [
        (pdf(["private"], "password"), ".pdf", "encrypted"),
        (locked, ".docx", "encrypted"),
        (locked, ".pptx", "encrypted"),
        (b"Content-Type: application/pkcs7-mime\n\nprivate", ".eml", "encrypted"),
        (compound, ".docx", "not a .docx file"),
        (edited(files[".docx"], {"word/document.xml": halved}), ".docx", "broken"),
        (edited(files[".pptx"], {"ppt/slides/slide2.xml": halved}), ".pptx", "broken"),
        (b"private \xe9", ".html", "not UTF-8 text.*encoding: cp1252"),
        (b"Subject: private\n\n\xe9", ".eml", "not UTF-8 text"),
        (b"<meta charset=utf-8>private \xe9", ".html", "not the UTF-8 that the file says"),
        ("<p>private".encode("utf-16-le"), ".html", "broken"),
        (b"To: a\ndamaged\nContent-Type: text/html\n\n<p>private", ".eml", "broken"),
        (b"Content-Type: multipart/mixed; boundary=a\n\n--b\nContent-Type: x/y", ".eml", "broken"),
        (b"private words", ".eml", "not a .eml file"),
    ]
    for suffix, data in files.items():
        cases.append((halved(data), suffix, "broken"))
        cases.append((b"<p>private", suffix, f"not a {suffix} file"))
        for other in {*files, ".html", ".eml"} - {suffix}:
            cases.append((data, other, f"not a {other} file"))
    for data, suffix, message in cases:
        with pytest.raises(UnreadableError, match=message) as raised:
            extract(data, suffix, "utf-8")
        assert "private" not in str(raised.value)


def test_running_out_of_memory_is_not_taken_for_a_broken_file(monkeypatch):
    monkeypatch.setattr("batchllm.inputs.documents.pdf.page_text", lambda page: bytes(1 << 60))
    with pytest.raises(MemoryError):
        extract(pdf(["a"]), ".pdf", "utf-8")


def test_only_the_libraries_of_the_format_at_hand_are_loaded():
    script = (
        "import sys; from batchllm.inputs.documents.formats import extract;"
        "extract(b'<p>a', '.html', 'utf-8'); print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "selectolax" in loaded
    assert not loaded & {"anydoc", "office_oxide", "pypdfium2", "pyarrow", "numpy"}
