"""What every layer shares: arrays, columns, digests, keys, settings and tasks."""
