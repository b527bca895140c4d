"""What is installed on this machine, and whether it works on its GPU."""
