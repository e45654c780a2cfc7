"""The values in a table's cells, as people and spreadsheets type them."""

import re
import unicodedata
from decimal import Decimal
from urllib.parse import quote, unquote

from gputune.core.ranges import Range

BLANKS = ("", "-", "\N{EN DASH}", "\N{EM DASH}", "n/a", "na", "null")
# What a failed formula leaves, in any language: #REF!, #¿NOMBRE?, #N/A, Err:502, and those with no mark.
ERROR_CELL = re.compile(
    r"#[¡¿]?[^\W\da-z][^\sa-z!?]{1,30}\s?[!?]"
    r"|(?i:#[^\W\d]/[^\W\d]!?|#(ref|value|div/0|num|null)!|#name\?|(err|error|errore|erro|fehler|fout)\s?:\s?[57]\d\d)"
    r"|#(NV|YOK|HIÁNYZIK|NEDOSTUPNÝ|NENÍ_K_DISPOZICI|GETTING_DATA)"
)
# Words that a spreadsheet turns into a truth value or a date.
CONVERTED = re.compile(r"(?i)true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}[\d ,./-]+")


def text_cell(text: str) -> str:
    """The text as a cell that neither a spreadsheet nor our reader takes for a formula, a number, an error or a blank.

    An apostrophe then leads it, and what would be stripped or would split the row is escaped as in a URL.
    """

    def escaped(character: str) -> str:
        return quote(character, errors="surrogatepass")

    kept = "".join(c if c.isprintable() and c not in ";|%" else escaped(c) for c in text)
    kept = re.sub(r" \Z", "%20", kept)
    is_word = re.match(r"[^\W\d]|/", text) and not (ERROR_CELL.fullmatch(text) or CONVERTED.fullmatch(text))
    return text if is_word and kept == text and text.lower() not in BLANKS else f"'{kept}"


def cell_text(cell: str) -> str:
    """Undoes `text_cell`. Any other apostrophe is part of the text."""
    try:
        text = unquote(cell[1:], errors="surrogatepass")
    except UnicodeError:
        return cell
    return text if text and text_cell(text) == cell else cell


def word(text: str) -> str:
    """Lower case, with spaces and hyphens as underscores."""
    return re.sub(r"[\s\-_]+", "_", unicodedata.normalize("NFKC", text).strip().lower())


def number(text: str) -> Decimal:
    """A decimal point or comma, and thousands apart, where only one reading is possible."""
    plain = unicodedata.normalize("NFKC", text).strip().lstrip("'").replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", plain):
        raise ValueError(f"{text!r} could be thousands or a fraction; write it without the comma")
    if grouped := re.fullmatch(
        r"[+-]?[1-9]\d{0,2}(?:([ '_])\d{3}(?:\1\d{3})*|([.,])\d{3}(?:\2\d{3})+)(?:[.,]\d{1,2})?", plain
    ):
        plain = plain.replace(grouped[1] or grouped[2], "")
    if not re.fullmatch(r"[+-]?(\d{1,30}[.,]?\d{0,30}|[.,]\d{1,30})([eE][+-]?\d{1,2})?", plain):
        raise ValueError(f"{text!r} is not a number")
    return Decimal(plain.replace(",", "."))


def integer(text: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text.strip()):
        raise ValueError(f"{text!r} could be thousands or a fraction; write it without the point")
    value = number(text)
    if value != int(value):
        raise ValueError(f"{text!r} is not a whole number")
    return int(value)


def integers(text: str, ranges: bool = False) -> tuple[int, ...]:
    """1x3x8x8, 1×3×8×8, (1, 3, 8, 8), or a single number. With `ranges`, any of them may be one, such as 1..512."""
    inner = unicodedata.normalize("NFKC", text).strip().lstrip("'")
    inner = re.sub(r" ?\.\.\.? ?", "..", inner)  # a spreadsheet may have made an ellipsis of it
    if inner[:1] + inner[-1:] in ("()", "[]"):
        inner = inner[1:-1].strip().removesuffix(",")
    if inner.lower() in ("", "scalar"):
        return ()
    times = re.search(r"[xX×*]", inner)
    if times and "," in inner:
        raise ValueError(f"the comma in {text!r} could part two numbers or lie within one; write it like 1x1280")
    try:
        parts = re.split(r"[xX×*]" if times else r"\s*[,;]\s*|\s+", inner)
        ends = [[integer(end) for end in part.split("..", int(ranges))] for part in parts]
    except ValueError as error:
        forms = "1x3x8x8 or (1, 3, 8, 8)" + ", with ranges like 1..512x768" * ranges
        raise ValueError(f"{text!r} is not whole numbers written like {forms}") from error
    return tuple(Range(*each) if len(each) > 1 else each[0] for each in ends)
