"""The outside world: sources, record formats and file systems. Imports nothing from streamfit."""
