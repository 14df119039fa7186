"""Lag, metrics and the status page, which observe a run."""
