"""The planner: pure functions from row lengths and a job to steps. Nothing here does I/O or reads a clock.

Saved states depend on the order made here, so it is a stored format. A change that moves any row needs a new
ORDER_VERSION, with the old order kept for states that carry the old one. tests/planning/test_golden.py pins it.
"""

ORDER_VERSION = 1
