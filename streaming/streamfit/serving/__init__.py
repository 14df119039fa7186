"""Publishes committed models for serving, from the driver."""
