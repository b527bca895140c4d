"""This folder is put on the `sys.path` of a Python model."""
