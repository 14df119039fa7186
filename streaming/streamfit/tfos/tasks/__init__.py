"""What runs in Spark's tasks: feeding, scoring and TFRecord files."""
