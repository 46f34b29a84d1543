"""Runs on disk: a run directory and its files, sweeps and comparisons."""
