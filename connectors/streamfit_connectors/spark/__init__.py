"""What Spark records and plans about a stream, read without its help."""
