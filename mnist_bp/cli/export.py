"""`mnist-bp export`"""

from pathlib import Path

import click

from mnist_bp.cli.options import NEW_FILE, model_option
from mnist_bp.cli.output import configure_logging, print_wrapped
from mnist_bp.errors import require_extra
from mnist_bp.utils.files import atomic_write, check_replaceable


@click.command()
@model_option
@click.argument("output", metavar="FILE.onnx", type=NEW_FILE)
def export(run: Path | None, output: Path) -> None:
    """Write a model as ONNX.

    Its input is float32, one sample in each row: an image's pixels or a table's values. The graph
    scales and imputes them as `predict` does. Its output is each class's probability.

    \b
    Example:
      mnist-bp export digits.onnx
    """
    if output.suffix.lower() != ".onnx":
        raise click.UsageError(f"Give a file name that ends in .onnx, not {output.name!r}.")
    with require_extra("onnx", "onnx"):
        from mnist_bp.onnx_export import PRODUCER, convert_to_onnx, describe_input
    from mnist_bp.runs.lookup import find_model

    configure_logging()
    check_replaceable(output, "an ONNX model", lambda start: start.startswith(b"\x12\x08" + PRODUCER.encode(), 2))
    model = find_model(run).model
    content = convert_to_onnx(model).SerializeToString()
    with atomic_write(output) as file:
        file.write(content)
    print_wrapped(f"Wrote {output}", f"Its input, `pixels`, is {describe_input(model.data_info.schema)}.")
