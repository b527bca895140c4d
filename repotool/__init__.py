"""What a Triton model repository is, and the commands that write and check one."""

__version__ = "0.1.0"
