"""The Keras side, which runs on the nodes. Only `signature` and `schedule` load no TensorFlow."""
