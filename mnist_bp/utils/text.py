"""Text formatting shared by the terminal and the log."""

import os
import re
import zlib
from collections.abc import Iterable, Sequence


def escape_text(text: object) -> str:
    """Escape control characters, so that a file name cannot inject a line or a terminal escape sequence."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"


def format_duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}m{seconds:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def format_list(items: Sequence[object], max_items: int = 6) -> str:
    """Join `items` with commas, eliding the middle if there are more than `max_items`."""
    return ", ".join(map(str, items if len(items) <= max_items else [*items[: max_items - 2], "...", items[-1]]))


def format_command(arguments: Iterable[object]) -> str:
    """Quote `arguments` for this platform's shell."""
    import shlex

    if os.name != "nt":
        return shlex.join(map(str, arguments))
    # cmd.exe treats single quotes as literal. Inside double quotes it still expands %NAME%, unless each % is quoted.
    quoted = (text if re.fullmatch(r"[\w.:\\/=+-]+", text) else f'"{text}"' for text in map(str, arguments))
    return " ".join(text.replace("%", '"%"') for text in quoted)


def hash_repr(value: object) -> str:
    """Return eight hexadecimal digits for a directory name. Stored runs depend on them."""
    return f"{zlib.crc32(ascii(value).encode()):08x}"


def redact_urls(text: str) -> str:
    """Remove the credentials and the query of any URL in `text`."""
    return re.sub(r"(?<=://)(?:[^/?#]*@)?([^?#\s]*)(?:[?#]\S*)?", r"\1", text)


def truncate_text(text: str, max_length: int) -> str:
    """Elide the middle, since names tend to differ at the start or the end."""
    head_length = (max_length - 3) // 3
    return text if len(text) <= max_length else f"{text[:head_length]}...{text[head_length + 3 - max_length :]}"
