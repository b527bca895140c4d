"""Python models: `model.py` runs in a process for each instance. `stub/` is the code of that process."""
