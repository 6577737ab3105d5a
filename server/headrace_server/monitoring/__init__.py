"""Metrics and the status page. Nothing here may stop a batch."""
