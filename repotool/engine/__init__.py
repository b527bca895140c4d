"""ONNX in, TensorRT plan out: profiles, the builder, and installing the engine in a repository."""
