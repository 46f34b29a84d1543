"""Optimizers. docs/maths.md gives their equations, and docs/custom.md shows how to write your own."""

from mnist_bp.optim.optimizers import FOOF, SGD, Adam, Optimizer, RMSprop

__all__ = ["FOOF", "SGD", "Adam", "Optimizer", "RMSprop"]
