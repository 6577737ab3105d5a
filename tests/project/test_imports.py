"""Which libraries each part may import. The layers are contracts in pyproject.toml."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CLIENT, SERVER = ROOT / "client/headrace", ROOT / "server/headrace_server"


def imports_in(folder):
    """Each file, with each module that it imports anywhere in it."""
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]:
                    yield path.relative_to(folder), name


def importers(folder, prefix):
    return {path.parts[0] for path, name in imports_in(folder) if name.partition(".")[0].startswith(prefix)}


@pytest.mark.slow
def test_only_the_cluster_knows_ray_and_only_the_api_knows_grpc():
    assert importers(SERVER, "ray") == {"cluster"} and importers(CLIENT, "ray") == set()
    assert importers(SERVER, "grpc") == {"api"}


def test_the_server_never_imports_torch():
    assert importers(SERVER, ("torch", "transformers")) == set()


def test_the_planner_imports_nothing_that_does_io_or_tells_the_time():
    pure = "bisect collections dataclasses decimal fractions functools hashlib heapq itertools json math numpy"
    own = (
        "headrace.errors",
        "headrace._wire.heap",
        "headrace.job",
        "headrace_server.planning",
        "headrace_server.core.arrays",
    )
    names = {name.partition(".")[0] for _, name in imports_in(SERVER / "planning") if not name.startswith(own)}
    assert "numpy" in names and names <= {*pure.split(), "copy", "threading", "typing", "xxhash"}


@pytest.mark.parametrize("module", ["headrace", "headrace_server.local", "headrace_server.service"])
@pytest.mark.slow
def test_importing_brings_in_neither_torch_nor_ray(module):
    program = f"import sys, {module}; print(sorted({{'torch', 'ray', 'pandas'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
