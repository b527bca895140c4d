"""KServe v2 over HTTP, on httptools."""
