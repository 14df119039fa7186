"""What runs in a node's two processes on an executor: the supervisor, and the program that it watches."""
