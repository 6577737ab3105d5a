"""Every training example runs as its docstring says, and learns."""

import contextlib
import functools
import io
import re
import runpy
import sys
from pathlib import Path

import pytest

import headrace
from headrace.integrations.evaluation import mean_loss
from headrace_server.cluster import private
from tests.integrations.processes import on_processes

ROOT = Path(__file__).parents[2]
# A script's objects live until its process ends. Freed sooner, DDP could end gloo's threads while holding the GIL.
GLOBALS = []


def run_example(name, folder, *flags):
    script = ROOT / "examples" / f"{name}.py"
    sys.path.insert(0, str(script.parent))
    sys.argv = [str(script), "--output", str(folder), *flags]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        GLOBALS.append(runpy.run_path(str(script), run_name="__main__"))
    print(printed.getvalue())  # for the report of a failure
    return printed.getvalue()


def result_of(printed):
    steps, loss = re.search(r"after (\d+) steps, the held-out loss is ([\d.]+)", printed[0]).groups()
    assert float(loss) < 1.5, printed[0]  # chance is 3.47
    return int(steps), float(loss)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("ddp", []), ("fsdp2", []), ("with_trainer", []), ("with_accelerate", []), ("with_lightning", ["--devices=2"])],
)
def test_an_example_learns_and_gives_the_same_when_resumed(tmp_path, name, flags):
    first, again = (result_of(on_processes(2, run_example, name, tmp_path, *flags)) for _ in range(2))
    assert again == pytest.approx(first, abs=2e-3)


def test_the_tensor_parallel_example_learns(tmp_path):
    result_of(on_processes(4, run_example, "tensor_parallel", tmp_path))


def test_the_context_parallel_example_learns_what_one_process_does(tmp_path):
    two, one = (on_processes(2, run_example, "context_parallel", tmp_path), on_processes(1, train_alone, tmp_path))
    assert result_of(two) == pytest.approx(one[0], abs=2e-3)


def train_alone(folder):
    sys.path.insert(0, str(ROOT / "examples"))
    import toy

    model = toy.model()
    optimizer = headrace.optim.adamw(model, lr=1e-2, weight_decay=0.01)
    with headrace.Loader(toy.job(folder)) as loader:
        schedule = headrace.optim.scheduler(optimizer, loader)
        for step in loader:
            for batch in step:
                (model(**batch).loss * batch.weight).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return len(loader), mean_loss(loader.eval("valid"), lambda batch: model(**batch).loss)


def test_the_compiled_example_needs_one_graph_for_each_bucket(tmp_path):
    result_of(on_processes(1, run_example, "compiled", tmp_path, "--backend=eager"))


def run_ray_example(folder):
    environment = {
        "env_vars": {"HOME": str(Path.home()), "PYTHONPATH": str(ROOT)},
        "worker_process_setup_hook": "tests.integrations.loopback.keep_stores_on_loopback",
    }
    private.private_ray = functools.partial(private.private_ray, runtime_env=environment)
    return run_example("ray_train", folder)


def test_the_ray_train_example_learns(tmp_path):
    result_of(on_processes(1, run_ray_example, tmp_path))
