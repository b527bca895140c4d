"""Users' samples and prompts, with one reader for each type of file; and synthetic samples. See docs/input-data.md."""
