"""The commands: from parsed arguments to the library, and the demo, checks and measurements."""
