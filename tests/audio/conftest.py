import pytest

from headrace_server.core.row_workers import RowWorkers


@pytest.fixture(autouse=True)
def rows_on_threads(request, monkeypatch):
    """Starting row workers takes a second, so only the slow tests do."""
    if not request.node.get_closest_marker("slow"):
        in_processes = RowWorkers.map
        monkeypatch.setattr(RowWorkers, "map", lambda *given, here=False: in_processes(*given, here=True))
