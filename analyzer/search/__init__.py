"""Finding the best config: profile, simulate, measure, confirm."""
