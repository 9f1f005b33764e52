"""Qualtrics writes each question's text below the header, and then its `{"ImportId": ...}`."""

from collections.abc import Iterator

from batchllm.inputs.files import InputFile
from batchllm.inputs.text import Record, UnfinishedError

_STANDARD_COLUMNS = {"StartDate": "Start Date", "ResponseId": "Response ID"}


def without_survey_headers(file: InputFile, records: Iterator[Record]) -> Iterator[Record]:
    first: list[Record] = []
    unfinished = None
    try:
        while len(first) < 2 and (record := next(records, None)):
            first.append(record)
    except UnfinishedError as error:
        unfinished = error
    rows = [row if isinstance(row, dict) else {} for _, row, _ in first]
    headers = [number for number, row in enumerate(rows, 1) if _is_a_header(row)]
    if headers:
        file.new_readings.add("Qualtrics' extra header rows are left out")
    yield from first[max(headers, default=0) :]
    if unfinished:
        raise unfinished
    yield from records


def _is_a_header(row: dict[str, str]) -> bool:
    cells = [cell for cell in row.values() if cell]
    has_ids = bool(cells) and all(cell.startswith('{"ImportId"') for cell in cells)
    # A workbook has only the texts.
    return has_ids or any(row.get(name) == text for name, text in _STANDARD_COLUMNS.items())
