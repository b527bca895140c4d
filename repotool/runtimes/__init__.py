"""Load one model file and run one batch. Each module imports its library only when a model is loaded."""
