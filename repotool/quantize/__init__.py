"""ONNX in, ONNX out: calibration, Q/DQ, half precision, and the accuracy gate."""
