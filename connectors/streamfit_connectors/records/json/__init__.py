"""JSON Lines and JSON messages."""
