"""Settings: what they are, and how a job file gives them. Nothing here loads Spark or TensorFlow."""
