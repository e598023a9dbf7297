"""Speed, memory and accuracy against baselines. Run each as ``python -m benchmarks.<name>``."""
