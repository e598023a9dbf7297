"""The public functions: `load`, `train`, `distill`, `evaluate` and `export`."""
