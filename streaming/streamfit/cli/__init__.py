"""The `streamfit` command."""
