"""The checkpoint store, which the driver writes: manifests, their parts, epochs and retention."""
