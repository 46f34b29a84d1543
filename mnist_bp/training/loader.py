"""From samples to batches: choose an epoch's order, and then gather, augment and shuffle it a chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from mnist_bp.arrays import Array, Indices
from mnist_bp.data.dataset import Inputs, to_columns
from mnist_bp.optim.schedules import compute_augmentation_strength
from mnist_bp.training.randomness import Purpose, create_rng
from mnist_bp.training.splits import Splits
from mnist_bp.training.state import TrainingState
from mnist_bp.training.step import Batch
from mnist_bp.utils.threads import parallel_imap, prefetch_map

CHUNK_SAMPLES = 2048
GPU_CHUNK_FLOATS = 2**26
DIFFICULTY_EXPONENT = 1.5  # a sample's probability grows as this power of its difficulty
MAX_DIFFICULTY = 0.6  # and no further, since the very hardest samples are often mislabeled


def draw_epoch_order(state: TrainingState, train_indices: Indices) -> NDArray[np.int32]:
    """After a few epochs most samples are easy, so hard-example sampling repeats those with a high difficulty."""
    rng = create_rng(state.config.seed, Purpose.ORDER, state.epoch)
    count, size, hard_fraction = len(train_indices), state.epoch_size, state.config.hard_share
    if state.difficulty is None or state.epoch == 0:
        order = np.concatenate([rng.permutation(count) for _ in range(-(-size // count))])[:size]
    else:
        weight = state.difficulty[train_indices].clip(max=MAX_DIFFICULTY).astype(float) ** DIFFICULTY_EXPONENT + 1e-12
        expected_copies = size * (hard_fraction * weight / weight.sum() + (1 - hard_fraction) / count)
        # Systematic sampling: rounding the cumulative sum gives every sample its expected copies, to within one.
        stops = np.floor(np.cumsum(expected_copies) + rng.random()).astype(np.intp)
        order = np.resize(rng.permutation(np.arange(count).repeat(np.diff(stops, prepend=0))), size)
    return np.asarray(train_indices[order], np.int32)


def compute_difficulty(outputs: Array, targets: Array) -> Array:
    distance: Array = np.abs(outputs - targets).sum(axis=0)
    return distance


@dataclass(frozen=True)
class Loader:
    state: TrainingState
    splits: Splits

    def iterate_epoch(self, steps_per_batch: int) -> Iterator[tuple[Indices, Batch]]:
        """Yield the samples' indices and the samples. A resumed epoch prepares its whole chunk again, and skips."""
        state = self.state
        assert state.order is not None
        max_chunk_size = GPU_CHUNK_FLOATS // self.splits.inputs[0].size if state.is_on_gpu else CHUNK_SAMPLES
        chunk_size = state.batch_size * max(1, max_chunk_size // state.batch_size)
        starts = range(state.position - state.position % chunk_size, state.epoch_size, chunk_size)
        prepare_chunk = partial(self._prepare_chunk, state.order.astype(np.intp), state.epoch, chunk_size)
        if state.config.prefetch == "on" and len(starts) > 1 and not state.is_on_gpu:
            chunks = prefetch_map(prepare_chunk, starts)
        else:
            chunks = parallel_imap(prepare_chunk, starts, state.thread_count)
        size, offset = steps_per_batch * state.batch_size, state.position % chunk_size
        for indices, chunk in chunks:
            for start in range(offset, len(indices), size):
                yield indices[start : start + size], chunk[start : start + size]
            offset = 0

    def draw_inputs(self, count: int, rng: np.random.Generator) -> Array:
        """Return random inputs from the distribution that is now being trained on."""
        samples = self.splits.get_samples(rng.choice(self.splits.train_indices, count))
        return self.augment_inputs(samples.inputs, self.state.step / self.state.total_steps, rng)

    def augment_inputs(self, inputs: Inputs, progress: float, rng: np.random.Generator) -> Array:
        state, augmentation = self.state, self.splits.augmentation
        if augmentation and (strength := compute_augmentation_strength(state.config, progress)):
            groups = augmentation(inputs, strength, state.config.warp_group, rng)
            return np.concatenate(list(map(state.transform_columns, groups)), axis=-1)
        return state.transform_columns(to_columns(inputs))

    def _prepare_chunk(self, order: Indices, epoch: int, size: int, start: int) -> tuple[Indices, Batch]:
        xp, config, indices = self.state.xp, self.state.config, order[start : start + size]
        rng, progress = create_rng(config.seed, Purpose.AUGMENTATION, epoch, start), epoch + start / len(order)
        inputs = self.augment_inputs(self.splits.get_samples(indices).inputs, progress / config.epochs, rng)
        if config.distortion and self.splits.augmentation:
            # Adjacent images share a transform, so shuffling gives every batch a mixture.
            permutation = rng.permutation(len(indices))
            indices, inputs = indices[permutation], inputs.take(xp.asarray(permutation), axis=-1)
        return indices, Batch(inputs, self.state.create_targets(xp.asarray(self.splits.class_indices[indices])))
