"""The spellings of class labels and of a column's categories: which of them mean the same."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnist_bp.data.cells import parse_number

MAX_NUMBER_LENGTH = 15  # a longer number may not be exact as a float
MAX_CODE_LENGTH = 2  # in codes such as AA, Aa and aa, or CO and Co, letter case is significant
MAX_TYPO_RATIO = 0.1  # of a spelling's count to that of the most frequent spelling


def normalize_text(value: object) -> str:
    """Single letters keep their case."""
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split())
    return text.casefold() if len(text) > 1 else text


def merge_spellings(counts: Mapping[Any, int]) -> dict[Any, int]:
    """Return each category's count. A category is spelled as most of its occurrences are.

    Spellings such as Cat and CAT are one category if the difference is accidental: all but one of them are rare, or
    other categories vary too.
    """
    groups: dict[str, Counter[Any]] = defaultdict(Counter)
    for value, count in counts.items():
        groups[_remove_period(normalize_text(value))][value] = count
    has_words = max(map(len, groups), default=0) > MAX_CODE_LENGTH
    is_systematic = sum(len(group) > 1 for group in groups.values()) > 1
    merged: dict[Any, int] = {}
    for group in groups.values():
        (top, top_count), *others = group.most_common()
        is_accidental = is_systematic or all(count <= MAX_TYPO_RATIO * top_count for _, count in others)
        has_one_case = len({"".join(unicodedata.normalize("NFKC", str(value)).split()) for value in group}) == 1
        merged |= {top: group.total()} if has_one_case or (has_words and is_accidental) else group
    return merged


def match_categories(values: Iterable[object], categories: Sequence[object]) -> list[int | None]:
    """Return the index of the category that is spelled the same, or else of the only one that is equivalent."""
    exact = {str(category): index for index, category in enumerate(categories)}
    equivalent: dict[object, int | None] = {}
    for index, key in enumerate(map(_get_equivalence_key, categories)):
        equivalent[key] = None if key in equivalent else index
    return [exact[text] if text in exact else equivalent.get(_get_equivalence_key(text)) for text in map(str, values)]


def respell_labels(labels: NDArray[Any], classes: Sequence[Any]) -> NDArray[Any]:
    """Give each label the spelling of its class, if it has one."""
    distinct, inverse = np.unique(labels, return_inverse=True)
    matches = zip(distinct.tolist(), match_categories(distinct.tolist(), classes), strict=True)
    return np.array([label if index is None else classes[index] for label, index in matches] or labels).take(inverse)


def _get_equivalence_key(value: object) -> object:
    text = normalize_text(value)
    number = parse_number(text) if len(text) <= MAX_NUMBER_LENGTH else None
    return _remove_period(text) if number is None else number


def _remove_period(text: str) -> str:
    return text.removesuffix(".") if len(text) > MAX_CODE_LENGTH else text
