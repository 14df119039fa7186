"""Decides what each column is to a model, and how it is read. It needs no TensorFlow."""
