"""Golden requests: recorded answers that a model must go on giving. See docs/golden.md."""
