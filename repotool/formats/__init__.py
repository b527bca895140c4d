"""A model file's signature, one module for each format."""
