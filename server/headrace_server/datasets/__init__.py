"""A source's rows by id, and the index of their lengths."""
