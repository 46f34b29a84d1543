"""Options that several commands share, and the click options that TrainingConfig declares."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.core import ParameterSource

from mnist_bp.cli.output import configure_logging, create_progress_bar
from mnist_bp.config import OPTIONS, TrainingConfig, format_flag
from mnist_bp.data.catalog import DATA_DIR, DATA_DIR_VARIABLE, MIRROR_VARIABLE, TIMEOUT_SECONDS
from mnist_bp.option_types import (
    COLUMN,
    COLUMNS,
    DATA_SOURCE,
    FiniteRange,
    format_value,
    get_metavar,
)
from mnist_bp.presets import PRESETS
from mnist_bp.utils.text import redact_urls

if TYPE_CHECKING:
    from mnist_bp.data.store import DatasetStore

Command = TypeVar("Command", bound=Callable[..., Any])

DIRECTORY = click.Path(file_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)

COMMON_OPTIONS = ("preset", "data", "epochs", "hidden", "lr", "batch_size", "seed")
# Any option that is not named here is listed under the first heading.
HEADINGS = {
    "Common options": "",
    "The network": "arch conv activation loss init dropout components summary",
    "The optimizer": "optimizer momentum weight_decay schedule label_smoothing damping clip",
    "The data": "label ignore keep read_as pixel_range train_size "
    "class_weight min_epoch_size hard_share distortion warp_group distortion_fade",
    "Measuring the error": "validation test_size folds fold",
    "Stopping and saving": "check_every checkpoint_every keep_checkpoints save_seconds",
    "Speed": "device threads prefetch shortcuts",
    "Downloading": "data_dir mirrors timeout",
}


class GroupedCommand(click.Command):
    """Its help lists the options under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {str(param.name): record for param in self.get_params(ctx) if (record := param.get_help_record(ctx))}
        groups = {
            heading: [records.pop(n) for n in names.split() if n in records] for heading, names in HEADINGS.items()
        }
        for heading, rows in (groups | {next(iter(HEADINGS)): list(records.values())}).items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows, col_max=22)


def typed_option(*names: str, type: Any, **attributes: Any) -> Callable[[Command], Command]:
    return click.option(*names, type=type, metavar=get_metavar(type), **attributes)


def config_options(names: Iterable[str]) -> Callable[[Command], Command]:
    def add_options(command: Command) -> Command:
        for name in reversed(list(names)):
            presets = {format_value(getattr(TrainingConfig, name)): ["default"]}
            for preset, values in PRESETS.items():
                if name in values and format_value(values[name]) != format_value(getattr(TrainingConfig, name)):
                    presets.setdefault(format_value(values[name]), []).append(preset)
            defaults = "; ".join(f"{', '.join(group)}: {value}" for value, group in presets.items())
            help = f"{OPTIONS[name].help}  [{defaults}]"
            repeatable: dict[str, Any] = (
                {"multiple": True, "callback": _join_values} if OPTIONS[name].type is COLUMNS else {}
            )
            command = typed_option(format_flag(name), type=OPTIONS[name].type, help=help, **repeatable)(command)
        return command

    return add_options


def _join_values(ctx: click.Context, param: click.Parameter, lists: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    return sum(lists, ())


def get_explicit_options(values: dict[str, Any]) -> dict[str, Any]:
    """Return only what the user typed, which may override a preset or conflict with a stored run."""
    source = click.get_current_context().get_parameter_source
    return {name: value for name, value in values.items() if source(name) is not ParameterSource.DEFAULT}


def with_store(command: Callable[..., Any]) -> Callable[..., Any]:
    """Combine the download options into one argument, `store`."""

    @click.option(
        "--data-dir",
        type=DIRECTORY,
        metavar="DIR",
        default=DATA_DIR,
        show_default=True,
        envvar=DATA_DIR_VARIABLE,
        show_envvar=True,
        help="Where mnist and fashion are kept.",
    )
    @click.option(
        "--mirror",
        "mirrors",
        metavar="URL",
        multiple=True,
        envvar=MIRROR_VARIABLE,
        show_envvar=True,
        callback=_validate_mirrors,
        help="Download from here instead of the built-in mirrors. May be repeated.",
    )
    @typed_option(
        "--timeout",
        type=FiniteRange(0.01, 3600),
        default=TIMEOUT_SECONDS,
        show_default=True,
        help="The timeout for a mirror, in seconds.",
    )
    @wraps(command)
    def call_with_store(data_dir: Path, mirrors: tuple[str, ...], timeout: float, **others: Any) -> Any:
        from mnist_bp.data.store import DatasetStore

        configure_logging()
        return command(store=DatasetStore(data_dir, mirrors, timeout, _open_download_bar), **others)

    return call_with_store


def get_data_dir_arguments(store: "DatasetStore") -> list[str]:
    """Return the arguments that make another command find the same data."""
    return [] if store.data_dir == Path(DATA_DIR) else ["--data-dir", str(store.data_dir)]


@contextmanager
def _open_download_bar() -> Iterator[Callable[[int, int | None], None]]:
    with create_progress_bar(unit="B", unit_scale=True) as bar:

        def update_bar(received: int, total: int | None) -> None:
            bar.total = total
            bar.update(received - bar.n)

        yield update_bar


def _validate_mirrors(ctx: click.Context, param: click.Parameter, mirrors: tuple[str, ...]) -> tuple[str, ...]:
    for mirror in mirrors:
        if not mirror.lower().startswith(("http://", "https://", "file://")):
            raise click.BadParameter(
                f"{redact_urls(mirror)!r}. Give a URL that starts with https://, http:// or file://."
            )
    return mirrors


def run_option(help: str, path_type: click.Path = DIRECTORY, metavar: str = "DIR") -> Callable[[Command], Command]:
    """--run, given once. Otherwise click would silently keep only the last."""

    def get_only_run(ctx: click.Context, param: click.Parameter, runs: tuple[Path, ...]) -> Path | None:
        if len(set(runs)) > 1:
            raise click.UsageError("This command takes one --run. `compare` and `plot` take several runs.", ctx)
        return runs[0] if runs else None

    return click.option("--run", type=path_type, metavar=metavar, multiple=True, callback=get_only_run, help=help)


ANY_PATH = click.Path(path_type=Path)
training_options = config_options(dict.fromkeys([*COMMON_OPTIONS, *OPTIONS]))
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON document.")
model_option = run_option(
    "A run, a model file or a checkpoint.  [default: the newest finished run under ./runs]", ANY_PATH, "PATH"
)
device_option = typed_option("--device", type=OPTIONS["device"].type, default="cpu", help=OPTIONS["device"].help)
label_option = typed_option("--label", type=COLUMN, help=OPTIONS["label"].help)
pixel_range_option = typed_option(
    "--pixel-range", type=OPTIONS["pixel_range"].type, default="auto", help=OPTIONS["pixel_range"].help
)
test_data_option = typed_option(
    "--data",
    type=DATA_SOURCE,
    help="What to score: mnist, fashion, sample, a directory or a file.  [default: the run's own]",
)
