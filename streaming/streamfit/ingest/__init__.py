"""What runs inside Spark's tasks: decoding rows, and routing them to the nodes."""
