"""Starts, supervises and reaches the nodes. The trainer and `tfos` share it."""
