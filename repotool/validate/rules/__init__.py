"""The rules, by topic. Each stands beside the check that applies it."""
