"""Stop runs at random times, and compare their final weights: python -m tests.soak [STOPS]

Each trial starts a run, or restarts a finished one with another seed, or extends one. It is stopped up to
three times, often during a save, and must produce the same result as the uninterrupted command.
"""

import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle, product

from mnist_bp.utils.files import PARTIAL_SUFFIX
from tests.support import RECIPES, Command, read_logged_epochs, read_metadata, read_weights

EPOCHS = 3
OPTIONS = ("--epochs", EPOCHS, "--checkpoint-every", 1, "--save-seconds", 0.02)
# The arguments after `train --run RUN`. Except for "fresh", RUN starts as a copy of the finished fresh run.
SCENARIOS = {"fresh": None, "restart": ("--restart", "--seed", 1), "extension": ("--epochs", 2 * EPOCHS)}


def is_saving(run):
    return any(any(directory.glob(f".*{PARTIAL_SUFFIX}")) for directory in (run, run / "checkpoints"))


def set_up_run(cli, recipe, scenario, run):
    """Prepare the directory `run`, and return the command that trains it."""
    shutil.rmtree(run, ignore_errors=True)
    if scenario != "fresh":
        shutil.copytree(cli.directory / f"{recipe} fresh", run)
    return "train", "--run", run, *(SCENARIOS[scenario] or (*RECIPES[recipe], *OPTIONS))


def interrupt_run(cli, command, run, max_delay, rng):
    """Return whether the signal arrived before the run finished."""
    with cli.start(*command) as process:
        time.sleep(rng.uniform(0, max_delay))
        waits_for_save = rng.random() < 0.4
        while waits_for_save and process.poll() is None and not is_saving(run):
            pass
        process.send_signal(signal.SIGKILL if waits_for_save or rng.random() < 0.7 else signal.SIGTERM)
        stderr = process.communicate()[1]
    assert process.returncode in (0, -signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM), stderr
    return process.returncode != 0


def run_soak_test(cli, total_stops):
    expected, durations = {}, {}
    for case in product(RECIPES, SCENARIOS):
        run, started = cli.directory / " ".join(case), time.monotonic()
        cli(*set_up_run(cli, *case, run))
        expected[case], durations[case] = (read_weights(run), read_logged_epochs(run)), time.monotonic() - started

    rng, counts, run = random.Random(0), Counter(), cli.directory / "trial"
    for recipe, scenario in cycle(expected):
        command, stop_count = set_up_run(cli, recipe, scenario, run), 0
        while stop_count < min(3, total_stops - counts["stops"]) and interrupt_run(
            cli, command, run, durations[recipe, scenario] / (1 + stop_count / 2), rng
        ):
            stop_count += 1
            counts["in the middle of a save"] += is_saving(run)
            assert scenario == "fresh" or any(run.glob("model*.npz")), "a finished model was lost"
            if scenario == "restart" and any(
                read_metadata(path)["settings"]["seed"] for path in run.glob("checkpoints/*.npz")
            ):
                command = command[:3]  # the restart is committed, so resume it
        cli(*command)
        counts["stops"] += stop_count
        counts[f"in {scenario} runs"] += stop_count
        counts["ended with identical weights"] += stop_count * (
            (read_weights(run), read_logged_epochs(run)) == expected[recipe, scenario]
        )
        if counts["stops"] == total_stops:
            break
    return counts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        counts = run_soak_test(Command(directory), int(sys.argv[1]) if sys.argv[1:] else 1000)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    sys.exit(counts["ended with identical weights"] != counts["stops"])
