"""Parsing the text of one cell of a table as a number or a date."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

MISSING_VALUES = {"", "?", "na", "n/a", "nan", "null", "#n/a", "<na>"}
# These mark a missing value among numbers or dates, but may be categories among words.
PLACEHOLDERS = MISSING_VALUES | {
    "-",
    "--",
    "–",
    "—",
    ".",
    "none",
    "missing",
    "unknown",
    "n.a.",
    "nat",
    "\\n",
    "#div/0!",
}
BOOLEANS = {"false": 0, "true": 1, "no": 0, "yes": 1}

DECIMAL_SEPARATORS = (".", ",")
_NUMBER = r"[-+]?(?=[D]?\d)(\d*|[1-9]\d{0,2}([G '’\xa0\u202f]\d{3})+|[1-9]\d?(G\d\d)+G\d{3})([D]\d*)?([eE][-+]?\d+)?"
NUMBER_PATTERNS = {
    ".": re.compile(_NUMBER.replace("D", ".").replace("G", ","), re.ASCII),
    ",": re.compile(_NUMBER.replace("D", ",").replace("G", r"\."), re.ASCII),
}
ASCII_FORMS = {ord("−"): ord("-")} | {code + 0xFEE0: code for code in range(33, 127)}  # of full-width characters
CURRENCY_PATTERN = re.compile(r"^([-+]?)[$€£¥₹]\s*|\s*[$€£¥₹]$")

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
DATE_PATTERN = re.compile(
    r"(?:[a-z]{3,9},? (?=.*[a-z]{3}))??(\d{4}|\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?([-/. ]) ?(\d\d?|[a-z]{3,9})"
    r"(?:st|nd|rd|th)?,?\2 ?(\d{4}|\d\d?)(?:,? (\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)?)?",
    re.ASCII,
)
EPOCH = datetime(2000, 1, 1)
LAST_SHORT_YEAR = 68  # as in strptime, 68 is 2068 and 69 is 1969


def parse_number(cell: str, decimal_separator: str = ".") -> float | None:
    """Thousands separators, a currency symbol and a percent sign are allowed."""
    text = CURRENCY_PATTERN.sub(r"\1", cell.translate(ASCII_FORMS))
    digits = text.removesuffix("%").rstrip()
    if not NUMBER_PATTERNS[decimal_separator].fullmatch(digits):
        return None
    number = float(re.sub(rf"[^-+\deE{decimal_separator}]", "", digits).replace(",", "."))
    return number / 100 if text.endswith("%") else number


def is_number(cell: str) -> bool:
    return any(parse_number(cell, separator) is not None for separator in DECIMAL_SEPARATORS)


def parse_date(cell: str, order: str) -> float | None:
    """Return the days since EPOCH. `order` decides 01/02/2024: "dmy" or "mdy". With "ymd", that is not a date."""
    with suppress(ValueError, OverflowError):
        if re.match(r"\d{4}-\d\d-\d\d|(19|20)\d{6}($|T)", cell):
            moment = datetime.fromisoformat(cell.removesuffix(" UTC"))
            moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
            return (moment - EPOCH) / timedelta(1)
    if not (match := DATE_PATTERN.fullmatch(cell.lower())):
        return None
    first, separator, second, third, hour, minute, seconds, half = match.groups("")
    if first.isalpha() or second.isalpha():
        order = "mdy" if first.isalpha() else "ymd" if len(first) == 4 else "dmy"
    elif len(first) == 4:
        order = "ymd"
    elif order == "ymd" or separator == " " or len(third) == 1:
        return None
    parts = dict(zip(order, (first, second, third), strict=True))
    with suppress(ValueError):
        year = int(parts["y"]) + (len(parts["y"]) < 4) * (2000 if int(parts["y"]) <= LAST_SHORT_YEAR else 1900)
        month = MONTHS.index(parts["m"][:3]) + 1 if parts["m"].isalpha() else int(parts["m"])
        hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour or 0)
        moment = datetime(year, month, int(parts["d"]), hours, int(minute or 0)) + timedelta(0, float(seconds or 0))
        return (moment - EPOCH) / timedelta(1)
    return None
