"""Finding the best config: time batches, simulate the grid, sweep at one rate, confirm. `search.py` has the steps."""
