"""Print where a preset's time goes, by sampling every thread about 500 times a second: products PRESET EPOCHS"""

import dis
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from functools import cache

import mnist_bp
from benchmarks.harness import print_row
from mnist_bp.training import measurement
from mnist_bp.utils.system import get_cpu_count

WAITING = ("_worker", "wait", "_wait_for_tstate_lock")


@cache
def find_matmul_offsets(code):
    """The offsets of its @ operators."""
    return {instruction.offset for instruction in dis.get_instructions(code) if instruction.argrepr == "@"}


def sample_threads():
    while not finished.wait(0.002):
        frames = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
        busy = [frame for frame in frames if frame.f_code.co_name not in WAITING]
        fraction = min(1, get_cpu_count() / max(1, len(busy)))  # more threads than cores take turns
        counts["products"] += fraction * sum(frame.f_lasti in find_matmul_offsets(frame.f_code) for frame in busy)
        counts["busy"] += fraction * len(busy)
        counts["cores"] += get_cpu_count()


def measure_epoch_with_timing(state, splits, learning_rate, measure=measurement.measure_epoch):
    """Time all that an epoch records but for its validation error, which is what the run asked for."""
    started = time.perf_counter()
    measure(state, replace(splits, validation=None), learning_rate)
    counts["recording"] += time.perf_counter() - started
    return measure(state, splits, learning_rate)


finished, counts, options = threading.Event(), Counter(), {"preset": sys.argv[1], "epochs": int(sys.argv[2])}
threading.Thread(target=sample_threads, daemon=True).start()
mnist_bp.train("mnist", **options)
finished.set()
measurement.measure_epoch = measure_epoch_with_timing
seconds = mnist_bp.train("mnist", **options).history[-1].seconds
fractions = counts["products"] / counts["busy"], counts["busy"] / counts["cores"]
print_row(
    f"`{options['preset']}`", *(f"{fraction:.0%}" for fraction in fractions), f"{counts['recording'] / seconds:.1%}"
)
