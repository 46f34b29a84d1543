"""`mnist-bp compare`"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mnist_bp.cli.options import json_option, with_store
from mnist_bp.cli.output import format_wrapped_table, print_json, print_lines, print_stderr, print_wrapped
from mnist_bp.utils.text import format_duration

if TYPE_CHECKING:
    from mnist_bp.data.store import DatasetStore
    from mnist_bp.runs.comparison import McNemarTest, RunGroup

SIGNIFICANCE_LEVEL = 0.05


@click.command()
@click.argument("paths", metavar="[DIR]...", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path))
@json_option
@with_store
def compare(paths: tuple[Path, ...], as_json: bool, store: "DatasetStore") -> None:
    """Rank finished runs, with the mean and range over their seeds.

    Each DIR is a run or a directory of runs. The default is ./runs. The lowest validation error comes
    first. For exactly two runs, it tests whether their difference is statistically significant.

    \b
    Example:
      mnist-bp compare runs/mnist-baseline runs/mnist-baseline-dropout0.2
    """
    from mnist_bp.runs.directory import RUNS_DIRECTORY

    print_comparison(paths or [RUNS_DIRECTORY], store, as_json)


def print_comparison(paths: Sequence[Path], store: "DatasetStore", as_json: bool, **extra_json: Any) -> None:
    from mnist_bp.runs.comparison import load_summaries, rank_groups, run_mcnemar_test

    runs = load_summaries(paths, only_finished=True)
    rankings = rank_groups(runs)
    test = run_mcnemar_test(runs[0], runs[1], store) if len(runs) == 2 else None
    if as_json:
        for warning in (warning for ranking in rankings for warning in _list_warnings(ranking)):
            print_stderr(warning)
        groups = [_encode_group(group, rank) for ranking in rankings for rank, group in enumerate(ranking, 1)]
        print_json({"groups": groups, **({"p_value": test and test.p_value} if len(runs) == 2 else {}), **extra_json})
        return
    for index, ranking in enumerate(rankings):
        title = f"Error on {ranking[0].runs[0].data_info.source}, in %: the mean, and the range over seeds"
        print_wrapped(*[""] * bool(index), title)
        header = ("settings", "runs", "validation", "test", "time", "")
        print_lines(*format_wrapped_table([header, *map(_format_row, ranking)], "<>>>><"))
        for warning in _list_warnings(ranking):
            print_wrapped(warning)
    if test:
        print_wrapped("", *_format_test(test, runs[0].path, runs[1].path))


def _encode_group(group: "RunGroup", rank: int) -> dict[str, Any]:
    config = group.runs[0].config.as_json()
    document = {
        "settings": {name: config[name] for name in group.varied_options},
        "runs": [str(run.path) for run in group.runs],
        "data": group.runs[0].data_info.source,
        "rank": rank,
        "tie": group.tied_rank is not None,
        "tied_rank": group.tied_rank,
    }
    for key in ("validation_error", "test_error", "training_error", "train_seconds"):
        scores = group.get_scores(key)
        document |= {key: group.get_mean_score(key), f"{key}_range": [min(scores), max(scores)] if scores else None}
    return document


def _format_row(group: "RunGroup") -> tuple[object, ...]:
    def format_error(key: str) -> str:
        if not (scores := group.get_scores(key)):
            return "-"
        mean, low, high = (f"{100 * score:.2f}" for score in (group.get_mean_score(key) or 0, min(scores), max(scores)))
        return f"{mean} ({low}-{high})" if len(scores) > 1 else mean

    duration = format_duration(group.get_mean_score("train_seconds") or 0)
    errors = map(format_error, ("validation_error", "test_error"))
    return group.format_label(), len(group.runs), *errors, duration, f"tie {group.tied_rank}" if group.tied_rank else ""


def _list_warnings(ranking: list["RunGroup"]) -> list[str]:
    from mnist_bp.runs.comparison import MIN_RANKED_SAMPLES

    validation_splits = {group.runs[0].config.validation for group in ranking if group.get_scores("validation_error")}
    has_unranked = len(ranking) > 1 and not ranking[-1].get_scores("validation_error")
    has_duplicate_seed = any(len({run.config.seed for run in group.runs}) < len(group.runs) for group in ranking)
    counts = [count for group in ranking for run in group.runs if (count := run.validation_count)]
    fewest = min(counts, default=MIN_RANKED_SAMPLES)
    conditions = {
        "Rows with the same tie number differ by no more than noise.": any(group.tied_rank for group in ranking),
        f"Only {fewest} validation samples rank some runs, which is too few. Use --folds.": fewest < MIN_RANKED_SAMPLES,
        "Some runs in one row have the same seed, so they are not independent trials.": has_duplicate_seed,
        "Runs with no validation error are not ranked, and come last.": has_unranked,
        "These runs have different validation splits, so their ranking is less reliable.": len(validation_splits) > 1,
        "Some runs were validated on the test set, so their test error is optimistic.": "test" in validation_splits,
    }
    return [warning for warning, applies in conditions.items() if applies]


def _format_test(test: "McNemarTest", first: Path, second: Path) -> list[str]:
    best = first if test.first_only_errors < test.second_only_errors else second
    is_significant = test.p_value < SIGNIFICANCE_LEVEL
    conclusion = f"{best} is better by more than chance" if is_significant else "The difference could be chance"
    p_value = f"p = {test.p_value:.2g}" if test.p_value >= 0.0001 else "p < 0.0001"
    return [
        f"Test samples that only one gets wrong: {test.first_only_errors:,} for {first}, "
        f"and {test.second_only_errors:,} for {second}.",
        f"{conclusion} ({p_value}, by McNemar's exact test). That is about these two models: other seeds may differ.",
    ]
