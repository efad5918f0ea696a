"""Rows and columns of numbers, among the titles, prefixes and indices of a log or a table.

Each step keeps the text's line breaks, so that an error names the right line. A step that chooses
between two readings adds a doubt, which is raised unless a stated batch confirms the choice.
"""

import math
import re
from itertools import islice, takewhile

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._io.numerals import SEPARATORS, Expected, fault, read_numbers, refuse, word_starts

_LINE = re.compile(r'^(?=.*[^\s,;"]).{1,300}', re.MULTILINE)  # its start shows what a line is
_CELL = re.compile(f"[^{re.escape(SEPARATORS)}]+")
_MISSING = r"#\S+|\.\.\.|[-?]|(?i:n/?a|null|none|ovf|err|true|false)"
_VALUE = rf"[-+]?\.?\d\S*|[\da-f]+|[\dA-F]+|(?i:[-+]?(nan|inf|infinity))|{_MISSING}"
_CLOCK = r"\s*([\d/.-]+[ T])?\d+:\d\d:\d\d(\.\d+|,\d+(?= ))?Z?( +\d+ +\d+(?= [A-Z] ))?"
_TAGS = r"(\s*\[([^][:]*:[^][]*| *+[^][ ,]* *)\])+(?=\s*[^\s,;[\])}])"  # [ 1.001] [INFO]
_LABELS = r"((?![\s[({]*+(0x\w+|[-+.\d]+)([\s,;]++(?![:=<>]|->)|:\S))[^:=>]*[:=>])*"  # I (3) app:
_NAMES = rf'([\s,"-]*+(?!({_VALUE})\b)[^\W\d]\w*+"?)+( -(?= ))?(?=[\s,;]+["[-]*\.?\d)'  # DATA,
_PREFIX = f"({_CLOCK})?({_TAGS})?{_LABELS}({_NAMES})?"
_INDEX_NAMES = r"|index|idx|id|no\.?|row|sample|step|frame|case|offset|(time|addr|unnamed).*"
# Headers that would pass for data: pandas' `,0,1`, and names such as `a,b` or `c0,c1` over no hex.
_NUMBERED = r'(?:""|index|)([,;\t])"?0"?(\1"?1\b.*)?\n+[^,;\t]'
_LETTERED = r"\W*([a-f]\b|(?P<l>[a-f])[01]\W+(?P=l)[12]\b)\W*?([a-z].*)?\n"
_HEADER = rf"{_NUMBERED}|{_LETTERED}(?!(?s:.*)(?<![\w/])\d*[a-df][\da-f]*\b)"
_NOT_PLAIN = r"\s*?[,;\t]|\s*[a-fA-F][01]?\b|(?:[-+.,;\s\da-fA-F]++|(?<=0)x)*+."  # at either end
_QUOTED_COMMA = r'"-?\d++(,\d+|(,\d{3})+(\.\d*)?)"'
_MOST_TITLE_LINES, _END = 1000, 4096  # how many characters are searched for a header or a footer


def read_rows(text: str, expected: Expected, suffix: str) -> Array:
    """Parse the one block of numbers in a text. Refuse a text that can be read in two ways."""
    doubts, header = list[Exception](), ""
    if re.match(_NOT_PLAIN, text[:200] + text[-200:]):
        text, header = _without_titles(text, suffix, doubts)
        text = _without_index(text, header, expected)
        if (first := _LINE.search(text)) and (prefix := _split(first[0])[0]):
            if "[" not in first[0] and (other := re.search(rf"(?m)^(?!{prefix}).*\w", text)):
                doubts.append(fault(text, other.start(), "lacks the prefix of the first row"))
            text = re.sub(f"(?m)^{prefix}", "", text)
    if "," in text and not re.search(r",\S", header):
        text = _with_decimal_points(text, expected, doubts)
    for mark in filter(text.__contains__, ',;"\t' if suffix in (".csv", ".tsv") else ",;"):
        gap = '""(?<![^\n]"")\n' if mark == '"' else rf'{mark}(?<=[\w."].)[ "]*{mark}+[ "]*[-\d]'
        if mark * 2 in text or " " in text or '"' in text:  # which is far quicker than the search
            refuse(gap, text, "shows that a value is missing")
    values = read_numbers(text, expected, suffix == ".hex")
    if not expected.confirms(values.size):
        for doubt in doubts or _column_doubts(text, values, expected, suffix):
            raise InputValueError(f"{doubt}: mend the file, or state a batch that it fits")
    return values


def _split(line: str) -> tuple[str, int, int]:
    """Return a pattern for prefixes like the line's, and its numbers of values and other words."""
    prefix = match[0] if (match := re.match(_PREFIX, line)) else ""
    pattern = "".join(
        r"[ \t]*+" + (r"<.*?>" if symbol else r"\w++" if number else re.escape(other))
        for symbol, number, other in re.findall(r"(<.*?>)|(\w*\d\w*)|(\w+|\S)", prefix)
    )
    matches = list(map(re.compile(_VALUE).fullmatch, _CELL.findall(line, len(prefix))))
    return pattern, len(matches) - matches.count(None), matches.count(None)


def _without_titles(text: str, suffix: str, doubts: list[Exception]) -> tuple[str, str]:
    """Drop the lines of words around the data, and return the last of those above it too."""
    splits = (_split(line[0]) for line in islice(_LINE.finditer(text), _MOST_TITLE_LINES))
    rows = islice((each for each in splits if each[1] and not each[2]), 9)
    own_prefix, width, _ = max(rows, key=lambda each: (each[1], not each[0]), default=("", 0, 0))

    def is_title(line: re.Match[str]) -> bool:
        prefix, values, words = _split(line[0])
        is_labelled = prefix not in ("", own_prefix) and (values <= words + 1 or "shape" in prefix)
        return (values <= words or is_labelled) and not re.search(r"\[[^]]*$|^[][\s,]*$", line[0])

    head = list(takewhile(is_title, islice(_LINE.finditer(text), _MOST_TITLE_LINES)))
    first = _LINE.search(text, head[-1].end() if head else 0)
    header = re.compile(_NUMBERED if suffix == ".hex" else _HEADER, re.I)
    head += [first] if first and header.match(text, first.start(), first.end() + _END) else []
    start = (text.find("\n", head[-1].end()) + 1 or len(text)) if head else 0
    last_lines = list(_LINE.finditer(text, max(start, len(text) - _END)))
    tail = list(takewhile(is_title, reversed(last_lines)))
    for line in {*head[-1:], *tail[-1:]} - {first}:
        numeric = [bool(re.fullmatch(r"[-+.\d]*\d", cell)) for cell in _CELL.findall(line[0])]
        if 0 < len(numeric) <= 2 * sum(numeric) and (len(numeric) == width or numeric[0]):
            doubts.append(fault(text, line.start(), "may start a title, or a damaged row"))
    body = text[start : tail[-1].start() if tail else None]
    return "\n" * text.count("\n", 0, start) + body, head[-1][0] if head else ""


def _without_index(text: str, header: str, expected: Expected) -> str:
    """Drop a first column that the header, or else the expected size, shows to be an index."""
    mark = re.search(r"[,;\t|]", header) or re.search(r"(?<=\S) ", header)
    if not mark or not (rows := [_CELL.findall(row[0]) for row in islice(_LINE.finditer(text), 9)]):
        return text
    is_counting = re.match(r"0$|0?12?3?4?5?6?7?8?9?$", "".join("".join(row[:1]) for row in rows))
    names = f"{_INDEX_NAMES}|[int]" if is_counting else _INDEX_NAMES if mark[0] != " " else "$."
    is_named = re.fullmatch(names, header[: mark.start()].strip(' "').lower())
    is_header = len(_CELL.findall(header, mark.end())) >= min(len(rows[0]) - 1, 9) or ";" in header
    if is_header and (is_named or (is_counting and not expected.fits(len(word_starts(text))))):
        return re.sub(rf"(?m)^ *+[^\n{mark[0]}]*[{mark[0]}]", "", text)
    return text


def _with_decimal_points(text: str, expected: Expected, doubts: list[Exception]) -> str:
    """Turn into points the commas that do not separate values."""
    is_float, has_columns = expected.dtype.kind == "f", any(mark in text for mark in ';\t"')
    is_list = re.search(r",(?<=\d,)([-\n]|\d++,\d)", text) and not re.search(_QUOTED_COMMA, text)
    if is_list or not re.search(r",\d", text) or not (comma := re.search(r"\d++,\d", text)):
        return text
    doubt = fault(text, comma.start(), "may be one number or two")
    if "." in text or "x" in text or not (is_float or has_columns):
        doubts += [doubt] * bool(has_columns or ("." not in text and re.search(r",0\d", text)))
        return text
    (pointed, commas), count = re.subn(r",(?<=\d,)(?=\d)", ".", text), len(word_starts(text))
    if is_float and ";" in text and not expected.confirms(count):
        return pointed
    if expected.fits(count) or not expected.fits(count - commas):
        doubts += [doubt] * expected.fits(count - commas)
        return text
    if not re.search(r",(?!\d{3}\b)\d|\b0,|\d{4},", text):
        raise fault(text, comma.start(), "may have a decimal comma, or one after its thousands")
    return pointed


def _column_doubts(text: str, values: Array, expected: Expected, suffix: str) -> list[Exception]:
    starts, lines = word_starts(text), np.frombuffer(f"{text}\n".encode("ascii", "replace"), "S1")
    widths = np.diff(starts.searchsorted(np.flatnonzero(lines == b"\n")), prepend=0)
    if values.shape != starts.shape or len(widths := widths[widths > 0]) < 2:
        return []
    ends, image = widths.cumsum(), math.prod(expected.shape[1:])
    if (values[: ends[0]] == np.arange(ends[0])).all() and expected.fits(ends[-1] - ends[0]):
        return [fault(text, starts[0], "may start a header that numbers the columns")]
    if widths.min() > 1 and values[0] in (0, 1) and expected.fits(ends[-1] - len(ends)):
        firsts, rows = values[ends - widths], np.arange(len(ends))
        if (firsts == values[0] + rows).all() or (firsts == rows * (ends[0] - 1)).all():
            return [fault(text, starts[0], "may start a column that numbers the rows")]
    are_odd = np.append(widths[:-1] != widths[0], widths[-1] > widths[0])
    is_table = suffix in (".csv", ".tsv") or (ends % image == 0).sum() < ends[-1] // image
    odd_rows = starts[(ends - widths)[are_odd & is_table][:1]]
    return [fault(text, start, "starts a row of another length") for start in odd_rows]
