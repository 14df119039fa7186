"""What the driver, the tasks and the nodes say to each other. It imports nothing else of streamfit."""
