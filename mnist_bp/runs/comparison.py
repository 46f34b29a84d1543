"""Run comparison: runs that differ only in seed form a group, and groups on the same dataset are ranked."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, pvariance
from typing import Any, NamedTuple

from mnist_bp.config import OPTIONS, TrainingConfig, create_config
from mnist_bp.data.schema import DatasetInfo
from mnist_bp.data.store import DatasetStore
from mnist_bp.errors import UserError
from mnist_bp.metrics import Z_95
from mnist_bp.option_types import ARRAY_SOURCE, format_value
from mnist_bp.runs.directory import RunDirectory
from mnist_bp.runs.lookup import find_model
from mnist_bp.runs.serialization import load_latest_checkpoint
from mnist_bp.runs.status import find_runs
from mnist_bp.training.factory import ComponentFactory
from mnist_bp.training.history import EpochMetrics
from mnist_bp.utils.text import format_count, format_list

logger = logging.getLogger(__name__)

# Apart from the seed, these affect only rounding, or are covered by the dataset's fingerprint.
IGNORED_OPTIONS = {"seed", "threads", "shortcuts", "data", "label", "read_as", "pixel_range"}
COMPARED_OPTIONS = [name for name, option in OPTIONS.items() if option.affects_result and name not in IGNORED_OPTIONS]
MIN_RANKED_SAMPLES = 100  # with fewer validation samples, one of them is over a point of error
DEFAULT_VALIDATION_COUNT = 1800  # assumed where a run did not record it: that of the default preset on MNIST


class RunSummary(NamedTuple):
    """A run without its weights."""

    path: Path
    config: TrainingConfig
    data_info: DatasetInfo
    history: list[EpochMetrics]
    scores: dict[str, Any]

    @property
    def validation_count(self) -> int | None:
        """None if the run did not record it."""
        record = self.data_info.split
        if record is None or self.config.validation == "test":
            return record and record.scored_count
        return sum(record.class_counts) if record.is_cross_validated or self.config.folds else record.validation_count


class RunGroup(NamedTuple):
    runs: list[RunSummary]
    varied_options: dict[str, Any]  # this group's values of the options that vary between groups on its dataset
    tied_rank: int | None = None  # if it is tied with any other group, the rank of the best of them

    def get_scores(self, key: str) -> list[float]:
        return [run.scores[key] for run in self.runs if run.scores[key] is not None]

    def get_mean_score(self, key: str) -> float | None:
        return fmean(scores) if (scores := self.get_scores(key)) else None

    def format_label(self, is_brief: bool = False) -> str:
        """List the varied options. For a legend, `is_brief` omits those that the preset implies."""
        options = dict(self.varied_options)
        if is_brief and "preset" in options:
            defaults = vars(create_config({"preset": options["preset"]}))
            options = {name: value for name, value in options.items() if name == "preset" or value != defaults[name]}
        options = options or {"preset": self.runs[0].config.preset}
        return " ".join(f"{name.replace('_', '-')}={format_value(value)}" for name, value in options.items())


class McNemarTest(NamedTuple):
    first_only_errors: int
    second_only_errors: int

    @property
    def p_value(self) -> float:
        """Exact and two-sided. Under the null hypothesis, each count is Binomial(n, 1/2), where n is their sum."""
        n = sum(self)
        log_binomials = (math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1) for k in range(min(self) + 1))
        return min(1.0, 2 * math.fsum(math.exp(log_binomial - n * math.log(2)) for log_binomial in log_binomials))


def load_summaries(paths: Iterable[Path], *, only_finished: bool) -> list[RunSummary]:
    directories: dict[Path, RunDirectory] = {}
    for path in paths:
        if not (runs := {directory.path.resolve(): directory for directory, _ in find_runs(path)}):
            raise UserError(f"There is no run in {path}. `mnist-bp status` lists the runs.")
        directories |= runs
    summaries, unfinished = [], []
    for directory in directories.values():
        try:
            state, _ = load_latest_checkpoint(directory, None)
        except UserError:
            logger.warning(f"Skipping {directory.path}, which has no valid checkpoint.")
            continue
        if state.is_finished or (state.history and not only_finished):
            scores = state.get_provenance()["scores"]
            if state.fold_errors:
                scores["validation_error"] = scores["cross_validation_error"]
            weight_decay = ComponentFactory(state.config, data_info=state.data_info).get_weight_decay()
            summaries.append(
                RunSummary(
                    directory.path,
                    replace(state.config, weight_decay=weight_decay),
                    state.data_info,
                    state.history,
                    scores,
                )
            )
        else:
            unfinished.append(directory.path)
    if unfinished:
        logger.warning(f"Skipping {format_count(len(unfinished), 'unfinished run')}: {format_list(unfinished, 4)}")
    if not summaries:
        raise UserError("None of these runs has finished. `mnist-bp status` shows their progress.")
    return summaries


def rank_groups(runs: Sequence[RunSummary]) -> list[list[RunGroup]]:
    """Return a ranking for each dataset, by ascending validation error. The test error is never used."""
    datasets: dict[object, dict[tuple[Any, ...], list[RunSummary]]] = defaultdict(lambda: defaultdict(list))
    # Other columns give another fingerprint, but runs that differ in those are still on the same rows.
    subsets = {(run.data_info.source, run.config.label) for run in runs if run.config.ignore or run.config.keep}
    for run in runs:
        file_key = run.data_info.source, run.config.label
        is_subset = file_key in subsets and run.data_info.source != ARRAY_SOURCE
        datasets[file_key if is_subset else run.data_info.fingerprint][
            tuple(getattr(run.config, name) for name in COMPARED_OPTIONS)
        ].append(run)
    rankings = []
    for runs_by_values in datasets.values():
        varied = [index for index, values in enumerate(zip(*runs_by_values, strict=True)) if len(set(values)) > 1]
        groups = [
            RunGroup(members, {COMPARED_OPTIONS[index]: values[index] for index in varied})
            for values, members in runs_by_values.items()
        ]
        groups.sort(key=lambda group: fmean(group.get_scores("validation_error") or [math.inf]))
        rankings.append(_mark_ties(groups))
    return rankings


def _mark_ties(groups: list[RunGroup]) -> list[RunGroup]:
    """Each group is tied with the best of the tier above it, or else begins a tier of its own."""
    leader = 0
    for index in range(1, len(groups)):
        if _are_tied(groups[leader], groups[index]):
            groups[leader], groups[index] = (groups[n]._replace(tied_rank=leader + 1) for n in (leader, index))
        else:
            leader = index
    return groups


def _are_tied(first: RunGroup, second: RunGroup) -> bool:
    """Student's t-test on the seeds' validation errors, at 5%. With too few seeds, the noise is the binomial one."""
    a, b = (group.get_scores("validation_error") for group in (first, second))
    if not a or not b:
        return False
    degrees, error = len(a) + len(b) - 2, fmean(a + b)
    sample_count = min(group.runs[0].validation_count or DEFAULT_VALIDATION_COUNT for group in (first, second))
    if degrees < 2:
        # The two models share their validation samples and many of their mistakes, which about halves the variance.
        variance, critical_value = error * (1 - error) / sample_count / 2, Z_95
    else:
        variance = sum(len(scores) * pvariance(scores) for scores in (a, b)) / degrees
        critical_value = Z_95 + 2.37 / degrees + 2.8 / degrees**2 + 3.6 / degrees**3  # within 1% of the quantile
    margin = critical_value * math.sqrt(variance * (1 / len(a) + 1 / len(b)))
    # However little the seeds differ, the validation samples cannot resolve less than their standard error.
    return abs(fmean(a) - fmean(b)) <= max(margin, math.sqrt(error * (1 - error) / sample_count))


def run_mcnemar_test(first: RunSummary, second: RunSummary, store: DatasetStore) -> McNemarTest | None:
    """Return None unless both runs can be evaluated on the same test samples."""
    if first.data_info.fingerprint != second.data_info.fingerprint or first.scores["test_error"] is None:
        return None
    try:
        a, b = (find_model(run.path).model.evaluate(store=store) for run in (first, second))
    except UserError as error:
        logger.warning(f"Cannot test whether the difference is significant. {error}")
        return None
    if a.split.inputs.tobytes() != b.split.inputs.tobytes():
        return None
    return McNemarTest(int((b.is_correct & ~a.is_correct).sum()), int((a.is_correct & ~b.is_correct).sum()))
