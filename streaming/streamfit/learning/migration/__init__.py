"""Carries a saved state into an edited model: by the names of what each row and column of a weight stands for."""
