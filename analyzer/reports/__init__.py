"""Views of one saved result."""
