"""The commands that write and check a repository. Only commands print and choose an exit status."""
