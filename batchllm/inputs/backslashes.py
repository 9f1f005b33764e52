r"""CSV as Spark and MySQL write it, with `\"` for a quote inside a quoted cell."""

import re

_DOUBLED, _ESCAPED = r'(?:[^"]|"")*+', r'(?:[^"\\]|\\.)*+'
_ESCAPE = re.compile(r'\\(["\\])')


class Backslashes:
    """Rewrites lines with doubled quotes, from the first record that makes sense only this way."""

    def __init__(self, delimiter: str) -> None:
        gap = re.escape(delimiter)
        self.are_in_use = False

        def record(inside: str, last_cell: str) -> re.Pattern[str]:
            cell = f'(?:"{inside}"|[^{gap}"\\n]*+)'
            return re.compile(f"(?:{cell}{gap})*+{last_cell.format(cell)}\\n?", re.DOTALL)

        self._whole = [record(inside, "{}") for inside in (_DOUBLED, _ESCAPED)]
        self._begun = [record(inside, f'"{inside}') for inside in (_DOUBLED, _ESCAPED)]
        self._quoted = re.compile(f'(?<![^{gap}])"{_ESCAPED}"?', re.DOTALL)

    def rewritten(self, line: str, starts_a_record: bool) -> str:
        if not self.are_in_use and starts_a_record and '\\"' in line:
            self.are_in_use = self._shows_them(line)
        if not self.are_in_use:
            return line
        opening = "" if starts_a_record else '"'  # it goes on inside a quoted cell
        return self._quoted.sub(_doubled, opening + line).removeprefix(opening)

    def _shows_them(self, line: str) -> bool:
        for usual, escaped in (self._whole, self._begun):
            if usual.fullmatch(line):
                return False
            if escaped.fullmatch(line):
                return True
        return False


def _doubled(cell: re.Match[str]) -> str:
    return _ESCAPE.sub(lambda escape: '""' if escape[1] == '"' else "\\", cell[0])
