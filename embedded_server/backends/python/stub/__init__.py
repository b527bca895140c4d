"""The process that runs a `model.py`. It imports little besides numpy, so that it starts fast."""
