"""Every fast path takes exactly the plain step, under a changing learning rate too."""

from contextlib import closing
from functools import partial
from itertools import product

import numpy as np
import pytest

from mnist_bp import nn
from mnist_bp.nn.losses import LOSSES
from mnist_bp.optim import FOOF, SGD, Adam, RMSprop
from mnist_bp.training import row_parallel
from mnist_bp.training.blocked_sgd import BlockedSGD
from mnist_bp.training.data_parallel import DataParallelStep
from mnist_bp.training.fast_paths import open_fastest_step
from mnist_bp.training.row_parallel import RowParallelStep
from mnist_bp.utils.threads import ThreadPool
from tests.nn.networks import assert_all_close, create_step, run_steps
from tests.support import create_training_state

SETTINGS = {"momentum": 0.5, "weight_decay": 0.01}


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(row_parallel, "MIN_PARTITION_SIZE", 1)
    monkeypatch.setattr(row_parallel, "SAMPLES_PER_CALL", 60)
    with closing(ThreadPool(3)) as pool:
        yield pool


def assert_equals_plain_step(create_fast_path, spec, optimizer, batch_size, step_count, **options):
    learning_rates = np.linspace(0.1, 0.01, step_count).tolist()
    (plain, batch), (other, _) = (create_step(spec, optimizer, batch_size, step_count, **options) for _ in range(2))
    fast = create_fast_path(**vars(other))
    assert isinstance(fast, DataParallelStep) or fast.is_supported(other)
    assert_all_close(run_steps(fast, batch, learning_rates), run_steps(plain, batch, learning_rates))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("spec", ["none", "dense5,sigmoid", "dense5,relu", "dense6,tanh,dense4,leaky-relu,dense5,relu"])
def test_blocked_sgd(spec, loss):
    for sgd, batch_size in product([SGD(), SGD(weight_decay=0.05), SGD(momentum=0.8, weight_decay=0.05)], [1, 3, 16]):
        assert_equals_plain_step(BlockedSGD, spec, sgd, batch_size, 144 // batch_size, loss=loss)


@pytest.mark.parametrize("optimizer", [SGD(**SETTINGS), Adam(**SETTINGS), RMSprop(**SETTINGS)])
@pytest.mark.parametrize("spec", ["none", "dense6,tanh,dense4,tanh", "dense6,gelu,bn,dropout0.3,dense4,ln"])
def test_row_parallel(pool, optimizer, spec):
    assert_equals_plain_step(partial(RowParallelStep, pool=pool), spec, optimizer, 20, 7, input_shape=(7, 7, 1))


@pytest.mark.parametrize("optimizer", [SGD(**SETTINGS), Adam(**SETTINGS), FOOF(**SETTINGS)])
@pytest.mark.parametrize("spec", ["dense6,relu,dropout0.3", "conv3k2,bn,maxpool2,relu,res(conv3k3same),dense4,ln"])
def test_data_parallel(pool, optimizer, spec):
    fast_path = partial(DataParallelStep, pool=pool)
    assert_equals_plain_step(fast_path, spec, optimizer, 20, 5, input_shape=(7, 7, 1), shard_count=3)


def test_shards_change_only_rounding_without_batch_statistics_or_dropout():
    steps = [create_step("conv3k2,relu,dense4,ln", SGD(**SETTINGS), 20, 3, shard_count=count) for count in (1, 3)]
    assert_all_close(*(run_steps(step, batch, [0.1] * 3) for step, batch in steps))


def test_a_fast_path_declines_a_subclass_that_overrides_a_method(pool):
    class ClippedSGD(SGD):
        def update_parameter(self, parameter, gradient, *others):
            super().update_parameter(parameter, gradient / max(1, np.linalg.norm(gradient)), *others)

    def list_supported(spec="dense2,relu", optimizer=None, subclassed_index=None):
        step, _ = create_step(spec, optimizer or SGD(), 1, 1, input_shape=(7, 7, 1))
        if subclassed_index is not None:
            layer = step.network.layers[subclassed_index]
            layer.__class__ = type("Subclass", (type(layer),), {"forward": nn.Layer.forward})
        return [path for path in (BlockedSGD, RowParallelStep) if path.is_supported(step)]

    assert list_supported() == [BlockedSGD, RowParallelStep]
    assert (
        list_supported("conv1k7") == list_supported(optimizer=ClippedSGD()) == list_supported(subclassed_index=0) == []
    )
    assert list_supported("dense2,dropout0.1") == list_supported(subclassed_index=1) == [RowParallelStep]


@pytest.mark.parametrize(
    ("preset", "name"), [("classic", "blocked SGD"), ("baseline", "row parallel"), ("standard", "data parallel")]
)
def test_presets_take_their_fast_paths_unless_disabled(sample, preset, name):
    for shortcuts, expected in (("on", name), ("off", "the plain step")):
        with open_fastest_step(create_training_state(sample, preset=preset, threads=2, shortcuts=shortcuts)[0]) as step:
            assert step.name == expected
