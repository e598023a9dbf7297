"""Config keys, and reading, migrating and validating configs."""
