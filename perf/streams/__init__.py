"""Measuring streams of tokens: from Triton over gRPC and `generate_stream`, and from OpenAI-compatible servers."""
