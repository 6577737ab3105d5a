"""Audio per CPU-second, for FLAC files that are decoded, changed in speed, and padded into float32 batches.

Each row's speed is 0.9, 1 or 1.1, with equal chance. A turn is one whole epoch, so nothing is prefetched outside it,
and all of a loader's processes count, Ray's too. Loaders take turns, and the median counts. Arguments choose among
`server`, `process`, `lhotse`, `lhotse-tuned`, `dr_flac` and `libsndfile`.
"""

import contextlib
import io
import json
import logging
import math
import os
import random
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Sized
from pathlib import Path

import psutil
import soundfile
import torch

import headrace
from benchmarks.corpus import DATA
from benchmarks.speech_corpus import RATE, speech
from benchmarks.usage import cpu_seconds
from headrace_server.ingest.media.flac import decoded_flac
from tests.support.servers import Server

SPEEDS, BATCH_SECONDS, TURNS = (0.9, 1.0, 1.1), 200, 7
NAMES = {
    "server": "Headrace, through the server",
    "process": "Headrace, in the process",
    "lhotse": "Lhotse, with its own sampler and collation",
    "lhotse-tuned": "Lhotse, with batches planned beforehand and padded by torch",
    "dr_flac": "The limit: Headrace's decoder alone, with no change of speed and no padding",
    "libsndfile": "Lhotse's decoder alone, likewise",
}

# Gives the real samples and the slots of each batch of an epoch.
Epoch = Callable[[], Iterable[tuple[int, int]]]


def rows_of(manifest: Path) -> list[dict]:
    rows = map(json.loads, manifest.read_text("utf-8").splitlines())
    return [row | {"audio_filepath": str(manifest.parent / row["audio_filepath"])} for row in rows]


def headrace_epoch(manifest: Path, server: str | None, cleanup: contextlib.ExitStack) -> Epoch:
    columns = {"input_values": {"audio": "audio_filepath", "rate": RATE, "duration": "duration"}}
    source = {"path": str(manifest), "columns": columns, "process": "speed"}
    job = {"sources": {"speech": source}, "batch": {"max_seconds": BATCH_SECONDS}}
    loader = cleanup.enter_context(headrace.Loader(job, server=server, device="cpu"))

    def epoch():
        loader.seek(0)
        return ((int(batch.lengths().sum()), batch["input_values"].numel()) for step in loader for batch in step)

    return epoch


def lhotse_cuts(manifest: Path):
    """All in memory, and read by libsndfile without asking other backends first."""
    import lhotse

    lhotse.set_current_audio_backend("LibsndfileBackend")
    return lhotse.CutSet.from_cuts(
        lhotse.Recording.from_file(row["audio_filepath"], str(number)).to_cut()
        for number, row in enumerate(rows_of(manifest))
    ).to_eager()


def perturbed(cuts):
    """Lhotse's recipes do this once, before training, so it is not timed."""
    speeds = random.Random(0).choices(SPEEDS, k=len(cuts))
    return cuts.from_cuts(cut if speed == 1 else cut.perturb_speed(speed) for cut, speed in zip(cuts, speeds))


def lhotse_sampler(manifest: Path):
    from lhotse.dataset import DynamicBucketingSampler

    warnings.filterwarnings("ignore", ".*eagerly read CutSet")  # a lazy one would parse its manifest in every epoch
    cuts = perturbed(lhotse_cuts(manifest))
    return DynamicBucketingSampler(cuts, max_duration=BATCH_SECONDS, num_buckets=30, shuffle=True)


def lhotse_epoch(manifest: Path) -> Epoch:
    """Without DataLoader workers, whose queues would only add to the CPU time."""
    from lhotse.dataset import AudioSamples

    sampler, load = lhotse_sampler(manifest), AudioSamples()
    return lambda: ((int(lengths.sum()), audio.numel()) for audio, lengths in map(load, sampler))


def tuned_lhotse_epoch(manifest: Path) -> Epoch:
    """Lhotse pads by mixing each cut with silence. This leaves it only the loading and the resampling."""
    batches = [list(cuts) for cuts in lhotse_sampler(manifest)]

    def load(cuts):
        with torch.inference_mode():
            rows = [torch.from_numpy(cut.load_audio()[0]) for cut in cuts]
            return sum(map(len, rows)), torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).numel()

    return lambda: map(load, batches)


def decoder_epoch(manifest: Path, decode: Callable[[str], Sized]) -> Epoch:
    paths = [row["audio_filepath"] for row in rows_of(manifest)]
    return lambda: ((samples, samples) for samples in map(len, map(decode, paths)))


def with_dr_flac(path: str) -> Sized:
    flac = decoded_flac(io.BytesIO(Path(path).read_bytes()), math.inf)
    return flac.read(flac.frames, "int16", always_2d=True)


def with_libsndfile(path: str) -> Sized:
    return soundfile.read(path, dtype="float32")[0]


def turn(epoch: Epoch, helpers: Callable[[], list[psutil.Process]]) -> tuple[float, float, float, float, float]:
    """Seconds of audio, the real share of slots, and seconds of this process, of the others, and of the clock."""
    others, own, clock = cpu_seconds(helpers()), time.process_time(), time.perf_counter()
    samples, slots = map(sum, zip(*epoch()))
    own, clock = time.process_time() - own, time.perf_counter() - clock
    return samples / RATE, samples / slots, own, cpu_seconds(helpers()) - others, clock


def main() -> None:
    torch.set_num_threads(1)  # more would spin, which counts against Lhotse
    logging.getLogger("headrace").setLevel(logging.ERROR)
    manifest, chosen = speech(), sys.argv[1:] or list(NAMES)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        os.environ["HEADRACE_CACHE"] = folder
        server = cleanup.enter_context(Server(folder, "--data-root", DATA)) if "server" in chosen else None

        def own_children() -> list[psutil.Process]:
            return list(set(psutil.Process().children(recursive=True)) - set(server.family() if server else ()))

        loaders = {
            "server": lambda: (headrace_epoch(manifest, server.address, cleanup), server.family),
            "process": lambda: (headrace_epoch(manifest, None, cleanup), own_children),
            "lhotse": lambda: (lhotse_epoch(manifest), list),
            "lhotse-tuned": lambda: (tuned_lhotse_epoch(manifest), list),
            "dr_flac": lambda: (decoder_epoch(manifest, with_dr_flac), list),
            "libsndfile": lambda: (decoder_epoch(manifest, with_libsndfile), list),
        }
        running = {name: loaders[name]() for name in chosen}
        for name, (epoch, _) in running.items():
            # A loader of Headrace's must end its epoch, or it would prefetch during another's turn.
            list(epoch()) if name in ("server", "process") else next(iter(epoch()))
        turns = [{name: turn(*own) for name, own in running.items()} for _ in range(TURNS)]
    report({name: [each[name] for each in turns] for name in chosen})


def report(turns: dict[str, list[tuple[float, ...]]]) -> None:
    print("| loader | audio per CPU-second, s | trainer's CPU per hour of audio, s | real share of slots | epoch, s |")
    print("|---|---|---|---|---|")
    rates, trainers = {}, {}
    for name, own in turns.items():
        figures = [
            (audio / (cpu + others), 3600 * cpu / audio, share, clock) for audio, share, cpu, others, clock in own
        ]
        rates[name], trainers[name], share, clock = map(statistics.median, zip(*figures))
        print(f"| {NAMES[name]} | {rates[name]:,.0f} | {trainers[name]:.2f} | {share:.1%} | {clock:.1f} |")
    for name in (name for name in turns if name.startswith("lhotse") and "server" in turns):
        print(
            f"\nAgainst {NAMES[name]}: {rates['server'] / rates[name]:.2f} times the audio per CPU-second, "
            f"and {trainers['server'] / trainers[name]:.1%} of the trainer's CPU."
        )


if __name__ == "__main__":
    main()
