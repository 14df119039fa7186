"""What runs in a node's program process: the server, the row buffer and the training program."""
