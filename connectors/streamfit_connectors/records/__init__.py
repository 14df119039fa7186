"""Bytes to checked, typed Arrow columns. Nothing here needs Spark or TensorFlow."""
