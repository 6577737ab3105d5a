"""The planner: pure functions from row lengths and a job to steps. Nothing here does I/O or reads a clock.

Saved states depend on the order made here, so it is a stored format. A change that moves any row needs a new line in
ORDERS, and the old ones stay for the states that name them. tests/planning/test_golden.py pins them.
"""

from headrace_server.planning.plan import Plan

ORDERS: dict[int, type[Plan]] = {1: Plan}
ORDER_VERSION = max(ORDERS)  # of a run that starts now
