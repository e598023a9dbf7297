"""Dataset names as users see them."""


def get_display_name(dataset_name: str) -> str:
    """Strip the ``@path`` suffix that distinguishes dataset directories within one process."""
    return dataset_name.partition("@")[0] if dataset_name.startswith("afa_") else dataset_name
