"""`streamfit init`: reads a sample, proposes features and labels, and writes a job."""
