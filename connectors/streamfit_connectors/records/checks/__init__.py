"""Values of any type to the wanted columns: what fits, and why the rest does not."""
