"""Inference backends, which run a network for the predictor: PyTorch and ONNX runtimes."""
