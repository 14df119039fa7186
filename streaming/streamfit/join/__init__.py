"""Joins events with labels that come later. It runs in the driver, on files that the commits name."""
