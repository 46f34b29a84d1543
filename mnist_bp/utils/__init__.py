"""Atomic files, CPU and memory limits, threads and text formatting."""
