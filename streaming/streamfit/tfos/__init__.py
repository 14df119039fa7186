"""TensorFlowOnSpark's interface, on streamfit's nodes. `docs/migrating-from-tfos.md` lists what is public.

The modules here keep TensorFlowOnSpark's names. The folders hold their parts, by the process that each runs in.
"""

__version__ = "2.2.5"
"""The release of TensorFlowOnSpark whose interface this is."""
