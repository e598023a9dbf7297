"""Inference: the predictor, its backends, batch prediction of files, and model export."""
