"""The entry point of the scripts that `streamfit submit` writes. They are kept, so its name must stay."""
