"""Judges the loss, in the driver: holds back a spike, and notices drift. Its state is in each commit."""
