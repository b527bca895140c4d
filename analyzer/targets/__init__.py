"""Servers to experiment on. Each takes configs, and serves them at an endpoint."""
