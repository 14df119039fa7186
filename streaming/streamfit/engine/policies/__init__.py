"""Judges each batch's loss and rejects, in the driver. All its state is in each commit."""
