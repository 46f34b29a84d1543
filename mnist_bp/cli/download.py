"""`mnist-bp download`"""

from typing import TYPE_CHECKING

import click

from mnist_bp.cli.options import with_store
from mnist_bp.cli.output import print_wrapped
from mnist_bp.data.catalog import FILE_SIZES, NAMED_DATASETS

if TYPE_CHECKING:
    from mnist_bp.data.store import DatasetStore


@click.command()
@click.argument("name", type=click.Choice(list(NAMED_DATASETS), case_sensitive=False), default="mnist")
@with_store
def download(name: str, store: "DatasetStore") -> None:
    """Download and verify MNIST or Fashion-MNIST.

    A file that exists and is valid is not downloaded again. The default dataset is mnist.

    \b
    Example:
      mnist-bp download fashion
    """
    store.download(name)
    print_wrapped(f"{name} is ready in {store.data_dir / name}: {len(FILE_SIZES)} files verified.")
