"""Analysis of language models, whose engines batch by themselves: only their limits are left to tune."""
