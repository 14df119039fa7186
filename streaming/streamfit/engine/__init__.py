"""What runs in the driver. `microbatch.py` holds the life of a micro-batch, and is the place to start."""
