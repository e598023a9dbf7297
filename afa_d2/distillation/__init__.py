"""Knowledge distillation: the teacher, its data loader, and unlabeled samples."""
