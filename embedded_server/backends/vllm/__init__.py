"""Triton's vLLM backend, on vLLM itself or on the continuous batching of `transformers`."""
