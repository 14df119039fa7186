"""The kinds of stream that the driver can be attached to, and how each one's batches are staged."""
