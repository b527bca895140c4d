"""Which models are loaded: building them, swapping them under load, and watching the repository."""
