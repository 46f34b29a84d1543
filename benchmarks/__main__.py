"""Reproduce the tables of docs/performance.md: python -m benchmarks [SUITE]..."""

import argparse
import compileall
from pathlib import Path

import mnist_bp
from benchmarks import accuracy, commands, training_speed
from benchmarks.harness import EXECUTABLE, measure_process, run_module

SUITES = {
    "presets": training_speed.benchmark_presets,
    "recipes": training_speed.benchmark_recipes,
    "shapes": training_speed.benchmark_shapes,
    "shortcuts": training_speed.benchmark_fast_paths,
    "products": commands.benchmark_matrix_products,
    "commands": commands.benchmark_commands,
    "techniques": accuracy.benchmark_techniques,
    "fashion": accuracy.benchmark_fashion,
    "small": accuracy.benchmark_small_datasets,
    "tables": accuracy.benchmark_tables,
    "grid": accuracy.benchmark_grid,
    "pictures": accuracy.benchmark_images,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: the first two)")
parser.add_argument("--seed", type=int, default=100, help="the first seed; the presets were tuned on others")
parser.add_argument("--seeds", type=int, help="the number of seeds, overriding each row's default")
parser.add_argument("--peer-seeds", type=int, default=10, help="run the peers on only the first N seeds")
parser.add_argument(
    "--presets", nargs="+", default=list(training_speed.PRESET_PEERS), choices=training_speed.PRESET_PEERS
)
parser.add_argument("--every", type=int, default=1, help="for `grid`: test only every Nth pair of options")
parser.add_argument("--plot", type=Path, help="for `presets`: the output path of the error-against-time plot")
parser.add_argument("--pictures", type=Path, help="for `pictures`: a directory of real images, with a labels.tsv")
parser.add_argument("--tables", type=Path, help="for `tables`: a directory of CSV files with the label last")
options = parser.parse_args()
if unknown := set(options.suites) - set(SUITES):
    parser.error(f"no suite named {unknown.pop()}")

# pip has compiled the peers. If Python cannot write bytecode, an editable install would compile at every start.
compileall.compile_dir(Path(mnist_bp.__file__).parent, quiet=1)
measure_process(EXECUTABLE, "download")
print(run_module("system_info").stdout, end="")
for suite in options.suites or ["presets", "recipes"]:
    SUITES[suite](options)
