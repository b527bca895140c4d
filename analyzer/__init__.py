"""Experiments on a running server: targets, search and reports."""
