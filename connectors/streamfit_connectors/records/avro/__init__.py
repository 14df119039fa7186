"""Avro container files and messages."""
