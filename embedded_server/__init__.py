"""A batching inference server that behaves as Triton does."""
