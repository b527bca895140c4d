"""Writing a repository: from a model file, or from a scaffold, to a folder with a config."""
