"""What runs in the driver of a TensorFlowOnSpark program."""
