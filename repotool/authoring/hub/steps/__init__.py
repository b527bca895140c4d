"""The Python steps of a pipeline. They are copied into the repository, so they import nothing of repotool."""
