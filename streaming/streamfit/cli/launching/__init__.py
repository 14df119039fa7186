"""Gets a job from a file to a cluster: writing one, checking it and submitting it."""
