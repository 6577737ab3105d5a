"""Metrics, the status page and the answers to the command line. Nothing here may stop a batch."""
