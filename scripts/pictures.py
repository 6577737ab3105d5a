"""Takes the pictures in docs/images, of real runs on made-up data. Run `python -m scripts.pictures`."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import headrace
from tests.monitoring.browsers import chromium
from tests.monitoring.support import Training, run_command, saved
from tests.support.data import write_tokens
from tests.support.servers import Server

IMAGES = Path(__file__).parents[1] / "docs/images"
SCREEN = {"width": 1200, "height": 800}
TRAINING_SECONDS = 40


def job_in(folder: Path) -> dict:
    random = np.random.default_rng(0)
    lengths = {"dictionary": random.lognormal(4, 0.7, 12_000), "manuals": random.lognormal(5, 1.1, 4000)}
    paths = {
        name: write_tokens(folder / f"{name}.parquet", own.clip(2, 2048).astype(int)) for name, own in lengths.items()
    }
    weights = {"dictionary": {0: 3, 800: 1}, "manuals": {0: 1, 800: 3}}
    return {
        "name": "english-lm",
        "sources": {name: {"path": path, "weight": weights[name]} for name, path in paths.items()},
        "mix": "weighted",
        "loss": "causal",
        "batch": {"max_tokens": 4096},
    }


def report(page, folder: Path, job: dict) -> None:
    ramp = {"of": "accumulate", "unit": "steps", "stages": {0: 1, 300: 2, 600: 4}}
    keys = {"steps": 1200, "ranks": 2, "ramp": ramp, "lr": {"schedule": "cosine", "warmup_steps": 60, "steps": 900}}
    run_command("plan", saved(folder, job | keys), "--html", folder / "report.html")
    page.goto((folder / "report.html").as_uri())
    page.wait_for_selector("canvas")
    page.screenshot(path=IMAGES / "report.png", full_page=True)


def status(page, folder: Path, job: dict) -> None:
    job = job | {"steps": 20_000}
    with Server(folder, "--feeders", 2) as server:
        page.goto(f"http://127.0.0.1:{server.http_port}/")
        for keys in {"name": "sweep-3"}, {"name": "chat-sft", "sources": "data/chats.jsonl"}:
            with (
                contextlib.suppress(FloatingPointError, headrace.DataError),
                headrace.Loader(job | keys, server=server.address) as loader,
            ):
                for step in loader:
                    if step.index == 212:
                        raise FloatingPointError
        with Training(job, server, 4, lambda rank, step: time.sleep(0.1 if rank == 2 else 0.06)):
            page.wait_for_selector("[data-kind=behind]", timeout=120_000)
            time.sleep(TRAINING_SECONDS)
            page.screenshot(path=IMAGES / "status.png", full_page=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="headrace-") as name, chromium() as browser:
        os.environ["HEADRACE_CACHE"] = f"{name}/cache"
        job = job_in(Path(name))
        for take in report, status:
            take(browser.new_page(viewport=SCREEN), Path(name), job)
