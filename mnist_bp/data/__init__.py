"""Datasets: downloading, reading, converting, splitting and augmenting. `sources.py` is the entry point."""
