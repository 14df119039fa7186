"""Scoring with a SavedModel on the executors, which cannot open Hadoop paths themselves."""
