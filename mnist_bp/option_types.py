"""The click types that click does not have. The command line and the library validate options with the same types."""

import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from mnist_bp.data.catalog import NAMED_DATASETS

BUILTIN_SOURCES = (*NAMED_DATASETS, "sample")
ARRAY_SOURCE = "arrays from Python"  # the source name of data that has no file
MAX_LAYERS = 100
MAX_UNITS = 1_000_000


def format_value(value: object) -> str:
    """Return an option's value as it would be typed."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple | list):
        return ",".join(map(format_value, value)) or "none"
    return "auto" if value is None else str(value).removesuffix(".0") if isinstance(value, float) else str(value)


class FiniteRange(click.FloatRange):
    """click.FloatRange accepts NaN, which compares false with both bounds."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return self.fail(f"{value!r} is not a number.", param, ctx) if math.isnan(number) else number


class ParsedType(click.ParamType):  # type: ignore[type-arg]  # generic only in recent versions of click
    """`parse` converts the text, or raises a ValueError that says what is expected."""

    def __init__(self, metavar: str, parse: Callable[[str], Any]) -> None:
        self.name, self.parse = metavar, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(format_value(value))
        except ValueError as error:
            self.fail(f"{value!r}. {error}", param, ctx)


class DataSourceType(ParsedType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        return click.Path().shell_complete(ctx, param, incomplete)


def get_metavar(option_type: Any) -> str | None:
    if isinstance(option_type, ParsedType):
        return option_type.name
    return "N" if isinstance(option_type, click.IntRange) else "X" if isinstance(option_type, FiniteRange) else None


def allow_auto(option_type: Any) -> ParsedType:
    return ParsedType(str(get_metavar(option_type)), lambda text: None if text == "auto" else option_type(text))


def create_list_type(item_type: Any, min_length: int, max_length: int, metavar: str) -> ParsedType:
    def parse_list(text: str) -> tuple[Any, ...]:
        items = [] if text.lower() == "none" else text.split(",")
        if not min_length <= len(items) <= max_length:
            raise ValueError(f"Give {min_length} to {max_length} values, separated by commas.")
        try:
            return tuple(map(item_type, items))
        except (ValueError, click.BadParameter) as error:
            raise ValueError(f"{error} Or give none." if min_length == 0 else str(error)) from error

    return ParsedType(metavar, parse_list)


def _parse_convolution(text: str) -> str:
    match = re.fullmatch(r"([1-9]\d{0,4})k([1-9]\d{0,2})(?:s([1-9]\d{0,2}))?(?:p([1-9]\d{0,2}))?", text.strip().lower())
    if not match:
        raise ValueError(
            "Give layers such as 20k5p2,40k3s2: 20 filters of 5x5 with 2x2 pooling, then 40 of 3x3 with a stride of 2."
        )
    filters, kernel_size, stride, pool_size = map(int, match.groups("1"))
    return f"{filters}k{kernel_size}" + f"s{stride}" * (stride > 1) + f"p{pool_size}" * (pool_size > 1)


def _parse_spec(text: str) -> str | None:
    if text == "auto":
        return None
    from mnist_bp.nn.spec import format_spec, parse_spec  # it imports NumPy

    return format_spec(parse_spec(text))


def _parse_validation(text: str) -> str:
    try:
        number, percent_sign, suffix = text.partition("%")
        if percent_sign and suffix in ("", "+") and 0 <= (percentage := float(number)) < 100:
            return f"{percentage:g}%{suffix}" if percentage else "0"
        return text if text in ("test", "cv") else str(click.IntRange(0, 10**9)(text))
    except (ValueError, click.BadParameter):
        raise ValueError("Give a number of samples, a percentage such as 10%, 0 for none, 'cv' or 'test'.") from None


def _parse_data_source(text: str) -> str:
    if not text:
        raise ValueError(f"Give a directory, a file, or one of {', '.join(BUILTIN_SOURCES)}.")
    return text if text in (*BUILTIN_SOURCES, ARRAY_SOURCE) else os.path.abspath(os.path.expanduser(text))


def _parse_read_as(text: str) -> str:
    if not re.fullmatch(r"auto|table|images|[1-9]\d{0,4}x[1-9]\d{0,4}(x[13])?", text.lower()):
        raise ValueError(
            "Give table, images, or the image height and width, such as 20x16. Add x1 for gray or x3 for color."
        )
    return text.lower()


def _parse_column(text: str) -> str | None:
    if not text.strip():
        raise ValueError("Give a column's name, its number from 1, first or last.")
    return None if text == "auto" else text.strip()


def _parse_columns(text: str) -> tuple[str, ...]:
    return () if text in ("none", "auto") else tuple(str(_parse_column(name)) for name in text.split(","))


def _parse_pixel_range(text: str) -> tuple[float, ...]:
    with suppress(ValueError):
        ends = () if text in ("none", "auto") else tuple(map(float, text.split(",")))
        if not ends or (len(set(ends)) == len(ends) == 2 and all(abs(end) < 1e30 for end in ends)):
            return ends
    raise ValueError("Give the background's value and then full foreground's, such as 0,16 or 255,0.")


LAYER_SIZES = create_list_type(click.IntRange(1, MAX_UNITS), 0, MAX_LAYERS, "N,N|none")
CONVOLUTIONS = create_list_type(_parse_convolution, 0, MAX_LAYERS, "LAYERS|none")
SPEC = ParsedType("SPEC", _parse_spec)
VALIDATION = ParsedType("N|P%[+]|cv|test", _parse_validation)
DATA_SOURCE = DataSourceType("DATA", _parse_data_source)
READ_AS = ParsedType("table|images|HxW[xC]", _parse_read_as)
COLUMN = ParsedType("COLUMN", _parse_column)
CHECKPOINT_COUNT = ParsedType("N|all", lambda text: text if text == "all" else click.IntRange(0, 10**6)(text))
COLUMNS = ParsedType("COLUMN", _parse_columns)
PIXEL_RANGE = ParsedType("X,X", _parse_pixel_range)
