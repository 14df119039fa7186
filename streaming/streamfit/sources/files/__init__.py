"""A directory of dropped files as a source."""
