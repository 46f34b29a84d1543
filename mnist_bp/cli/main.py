"""The entry point: command dispatch and error reporting."""

import atexit
import gc
import io
import os
import signal
import sys
from importlib import import_module
from typing import Any

import click

from mnist_bp import __version__
from mnist_bp.cli.signals import SignalExit, exit_by_signal
from mnist_bp.errors import UsageError, UserError, convert_system_errors

# Each command is defined in the module of the same name. The summaries are here so that `--help` imports none of them.
COMMANDS = {
    "download": "Download and verify MNIST or Fashion-MNIST.",
    "train": "Train a network, or continue a run that was stopped.",
    "evaluate": "Measure a model's error on test data.",
    "predict": "Recognize the digits in images, or classify the rows of a data file.",
    "plot": "Plot a run, or overlay the curves of several runs.",
    "status": "List runs, with their progress and errors.",
    "sweep": "Train a run for every combination of some options, and compare.",
    "compare": "Rank finished runs, with the mean and range over their seeds.",
    "explain": "Show one training step of a tiny network, number by number.",
    "gradcheck": "Check backpropagation against numerical gradients.",
    "export": "Write a model as ONNX.",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(import_module(f"mnist_bp.cli.{cmd_name}"), cmd_name) if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        from mnist_bp.cli.output import print_stderr

        try:
            with convert_system_errors():
                return super().invoke(ctx)
        except KeyboardInterrupt:
            raise SignalExit(signal.SIGINT) from None
        except click.UsageError as error:
            if error.message.startswith("Got unexpected extra"):
                hint = "Name a run with --run, join a list with commas, and quote values that contain spaces."
                raise click.UsageError(f"{error.message}.\n{hint}", error.ctx) from error
            raise
        except UserError as error:
            print_stderr(*f"Error: {error}".split("\n"))
            sys.exit(2 if isinstance(error, UsageError) else 1)


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="mnist-bp")
def program() -> None:
    """Train neural networks on MNIST, by hand-derived backpropagation.

    \b
    Example:
      mnist-bp train --data sample && mnist-bp evaluate
    """


def main() -> None:
    # utils/threads.py sets the limit. This only stops OpenBLAS from starting threads that it will never use.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Imports allocate many objects and no garbage, so frequent collections, and the one at exit, only cost time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a name may not be encodable, as on Windows
    try:
        program(prog_name="mnist-bp")
    except SignalExit as stop:
        exit_by_signal(stop.signum)  # click.echo has flushed every line
