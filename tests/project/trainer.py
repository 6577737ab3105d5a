"""A trainer that runs on any release, so it imports nothing but the client's public names.

As a program, it reads a JSON list of the arguments of `train`, and prints a JSON list of what that returns.
"""

import hashlib
import json
import sys

import headrace


def digest(step):
    """Of every byte that a step holds."""
    held = [step.index, step.epoch, step.lr_factor, step.rows, step.tokens, step.targets]
    for batch in step:
        held += [batch.source, batch.row_ids.tolist(), batch.offsets.tolist(), batch.strings, batch.tasks]
        held += [batch.is_dummy, batch.tokens, batch.targets, batch.weight]
        for name, value in sorted(batch.items()):
            is_tensor = hasattr(value, "shape")
            held += [name, (value.dtype, tuple(value.shape), value.numpy().tobytes()) if is_tensor else value]
    return hashlib.sha256(repr(held).encode()).hexdigest()[:16]


def train(job, save_at=None, **options):
    try:
        with headrace.Loader(job, **options) as loader:
            return {
                "state": loader.state_dict(save_at),
                "steps": list(map(digest, loader)),
                "eval": {name: list(map(digest, loader.eval(name))) for name in loader.job.eval},
            }
    except headrace.HeadraceError as error:
        return {"error": type(error).__name__, "message": str(error)}


if __name__ == "__main__":
    print(json.dumps({"client": headrace.__file__, "results": [train(**each) for each in json.load(sys.stdin)]}))
