"""Calibrating and quantizing ONNX graphs, proving their accuracy, and building TensorRT engines from them."""
