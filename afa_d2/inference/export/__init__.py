"""Model export to ONNX and ``torch.export``."""
