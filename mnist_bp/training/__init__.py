"""Training in memory. Read step.py first, and then loop.py."""
