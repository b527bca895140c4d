"""A model file or a repository, described as JSON and shown as text."""
