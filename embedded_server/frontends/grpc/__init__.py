"""KServe v2 over gRPC. The handlers take and give bytes, and only the transports know grpcio."""
