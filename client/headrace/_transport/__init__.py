"""Fetches frames from a server, through any failure."""
