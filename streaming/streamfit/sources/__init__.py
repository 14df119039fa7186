"""The kinds of stream that a job can read. `contract.py` says what each must do, and is the place to start."""
