"""File output, distributed communication, logging and errors. None of it imports PyTorch."""
