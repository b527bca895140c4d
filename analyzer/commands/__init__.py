"""The commands that run experiments, and those that show their results."""
