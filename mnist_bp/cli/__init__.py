"""One module per command. This is the only package that prints or handles signals.

Each command imports NumPy and the other heavy modules when it runs, so that `--help` starts quickly.
"""
