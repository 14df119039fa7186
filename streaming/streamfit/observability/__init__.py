"""Prometheus metrics, which observe the driver's state."""
