"""Applies the user's transform to decoded rows. `run.py` is the place to start."""
