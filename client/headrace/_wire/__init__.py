"""Frames as they travel between a server and a trainer."""
