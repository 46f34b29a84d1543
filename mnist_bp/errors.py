"""Errors that the user can fix. The command line prints their message without a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from mnist_bp.utils.text import format_command


class UserError(Exception):
    """The message names the cause and the fix."""


class UsageError(UserError):
    """The options are invalid, or conflict with the stored run."""


@contextmanager
def require_extra(extra: str, *packages: str) -> Iterator[None]:
    """Convert an ImportError of an optional dependency to a UserError that gives the install command."""
    try:
        yield
    except ImportError as error:
        raise UserError(
            f"This needs the '{extra}' extra ({error}). Install it with:\n"
            f"  {format_command([sys.executable, '-m', 'pip', 'install', *packages])}\n"
            f'or, in a checkout, with: pip install ".[{extra}]"'
        ) from error


@contextmanager
def convert_system_errors() -> Iterator[None]:
    """Convert OSError and MemoryError to UserError, since the user can fix those too."""
    try:
        yield
    except BrokenPipeError:
        raise  # click exits silently
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        message = f"{prefix}{error.strerror or error}. Check the path, its permissions and the free space."
        raise UserError(message) from error
    except MemoryError as error:
        kind = "GPU memory" if type(error).__module__.startswith("cupy") else "memory"
        raise UserError(f"Out of {kind}. Use a smaller network, batch or dataset.") from error
