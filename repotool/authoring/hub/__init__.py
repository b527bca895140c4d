"""From a Hugging Face checkpoint to a pipeline: preprocessing, the model in ONNX, and postprocessing."""
