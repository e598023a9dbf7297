"""A run's HTML report, and label-error detection."""
