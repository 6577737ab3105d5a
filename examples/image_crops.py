"""Classifies images of unequal size. Feeders decode each one and cut a fresh crop in every epoch, as a row of patches.

python -m benchmarks.speech_corpus    # prints the path of a manifest of images
python examples/image_crops.py MANIFEST

On a server, `crop` and `measure` would be installed as entry points, and the job would name them.
"""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import toy
from PIL import Image

import headrace
from headrace.integrations.evaluation import mean_loss

PATCH, MOST_ACROSS = 16, 16  # pixels across a patch, and patches across an image


def grid_of(height: np.ndarray, width: np.ndarray) -> np.ndarray:
    """The patches down and across an image, which keeps its proportions."""
    size = np.array([height, width]) / PATCH
    return np.maximum(size / np.maximum(size.max(axis=0) / MOST_ACROSS, 1), 1).astype(int)


def measure(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Runs once. The plan needs each row's length, and opens no image for it."""
    down, across = grid_of(rows["height"].to_numpy(), rows["width"].to_numpy())
    return rows.append_column("patch_count", pa.array(down * across))


def crop(row: dict, rng: np.random.Generator) -> dict:
    """Runs whenever a row is served. An evaluation set gets the same `rng` every time, and so the same crop."""
    image = Image.open(io.BytesIO(row["image"])).convert("RGBA")
    down, across = grid_of(image.height, image.width)
    size = np.array(image.size) * rng.uniform(0.7, 1)
    corner = rng.random(2) * (image.size - size)
    cut = image.resize((across * PATCH, down * PATCH), box=(*corner, *np.minimum(corner + size, image.size)))
    patches = np.asarray(cut).reshape(down, PATCH, across, PATCH * 4).swapaxes(1, 2).reshape(down * across, -1)
    return {"patches": patches, "label": row["label"]}


def job(manifest: Path, topics: list[str], epochs: int) -> dict:
    source = {
        "path": manifest.resolve(),
        "transform": measure,
        "columns": {"image": {"file": "image_path"}, "label": {"from": "topic", "classes": topics}},
        "length": "patch_count",
        "process": crop,
        "holdout": {"valid": 0.1},
    }
    return {"sources": {"images": source}, "epochs": epochs, "batch": {"max_tokens": 1024}, "accumulate": 2}


class Classifier(torch.nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.embed, self.head = torch.nn.Linear(PATCH * PATCH * 4, 64), torch.nn.Linear(64, classes)

    def forward(self, batch: headrace.Batch) -> torch.Tensor:
        real = batch.mask("patches")[..., None]
        pooled = (self.embed(batch["patches"] / 255 - 0.5).relu() * real).sum(1) / real.sum(1)
        return torch.nn.functional.cross_entropy(self.head(pooled), batch["label"])


if __name__ == "__main__":
    options = toy.parser()
    options.add_argument("manifest", type=Path, help="JSON lines with image_path, height, width and topic")
    options.add_argument("--epochs", type=int, default=5)
    flags, device = options.parse_args(), toy.device()
    topics = sorted({json.loads(line)["topic"] for line in flags.manifest.read_text("utf-8").splitlines()})
    torch.manual_seed(0)
    model = Classifier(len(topics)).to(device)
    optimizer = headrace.optim.adamw(model, lr=1e-3, weight_decay=0.01)

    with headrace.Loader(job(flags.manifest, topics, flags.epochs), device=device) as loader:
        before = mean_loss(loader.eval("valid"), model)
        for step in loader:
            for batch in step:
                (model(batch) * batch.weight).backward()
            optimizer.step()
            optimizer.zero_grad()
        after = mean_loss(loader.eval("valid"), model)
    print(f"after {len(loader)} steps, the held-out loss is {after:.3f}, from {before:.3f}")
