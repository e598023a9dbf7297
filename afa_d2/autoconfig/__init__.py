"""Auto-configuration: config overrides from dataset statistics, and the time budget."""
