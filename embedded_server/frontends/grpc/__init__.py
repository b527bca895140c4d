"""KServe v2 over gRPC. Only `transport` knows grpcio; the handlers take and give bytes."""
