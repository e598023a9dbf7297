"""The checkpoint format, loading weights into models, and converting the authors' files."""
