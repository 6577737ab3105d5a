"""Headrace's client: batches of sequences of unequal length, planned centrally and padded on the trainer's device."""
