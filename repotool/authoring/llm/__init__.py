"""Drafting repositories for language models."""
