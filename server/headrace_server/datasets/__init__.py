"""A source's rows by id, and the index of their lengths. `prepare_source` makes it, and `open_dataset` reads it."""
