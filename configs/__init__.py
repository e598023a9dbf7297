"""The packaged configs; installed as ``afa_d2.configs``."""
