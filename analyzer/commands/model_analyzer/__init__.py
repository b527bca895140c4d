"""Model Analyzer's YAML file, as `analyze -f` reads it."""
