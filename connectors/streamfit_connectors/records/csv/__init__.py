"""CSV, as programs write it and as people save it."""
