"""Choosing a faster implementation of the step in step.py. Nothing here is needed to understand that step.

A fast path takes the step only if it supports every part of it. docs/performance.md has the timing of each.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from mnist_bp.training.blocked_sgd import BlockedSGD
from mnist_bp.training.data_parallel import DataParallelStep, count_useful_shards
from mnist_bp.training.row_parallel import RowParallelStep
from mnist_bp.training.state import TrainingState
from mnist_bp.training.step import TrainingStep
from mnist_bp.utils.threads import ThreadPool


@contextmanager
def open_fastest_step(state: TrainingState) -> Iterator[TrainingStep]:
    """The first call fixes state.shard_count, which affects the result and so is stored."""
    plain, threads = state.create_step(), state.thread_count
    with closing(ThreadPool(threads)) as pool:
        if state.config.shortcuts == "off" or state.is_on_gpu:
            yield plain
        elif plain.shard_count == 1 and BlockedSGD.is_supported(plain):
            yield BlockedSGD(**vars(plain))
        elif plain.shard_count == 1 and RowParallelStep.is_supported(plain):
            yield RowParallelStep(**vars(plain), pool=pool)
        else:
            state.shard_count = state.shard_count or count_useful_shards(plain, threads)
            yield DataParallelStep(**vars(state.create_step()), pool=pool) if state.shard_count > 1 else plain
