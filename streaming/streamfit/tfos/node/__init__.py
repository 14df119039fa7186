"""What runs beside the user's function on a node."""
