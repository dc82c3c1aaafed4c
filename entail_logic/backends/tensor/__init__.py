"""The pipeline's stages as a list of tensor operations, for PyTorch and ONNX."""
