"""One verdict for CI, from every check that a model change should pass. See docs/gate.md."""
