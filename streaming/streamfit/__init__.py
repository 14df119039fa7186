"""Keep a Keras model learning from a Spark stream."""
