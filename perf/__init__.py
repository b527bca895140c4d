"""Load generation and measurement against any KServe v2 server."""
