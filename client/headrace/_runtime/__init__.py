"""What runs behind an open loader."""
