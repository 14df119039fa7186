"""Folders on the local disk and on Hadoop file systems, behind one contract. They are used by the driver."""
