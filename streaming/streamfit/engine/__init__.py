"""What runs in the driver. `transitions.py` has the life of a run and of a micro-batch, and is the place to start."""
