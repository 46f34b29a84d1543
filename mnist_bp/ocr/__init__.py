"""Finding and normalizing the digits in an image. Requires Pillow and SciPy. `pipeline.py` is the entry point."""
