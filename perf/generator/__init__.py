"""Processes that send pre-encoded requests on a schedule, and note when each was answered."""
