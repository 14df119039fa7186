"""What runs inside Spark's tasks: starting nodes, and decoding and dealing out rows."""
