"""What the adapters must refuse under DeepSpeed. It reads Accelerate's plugin, and never imports DeepSpeed."""

import importlib.metadata
import re
from typing import Any

from headrace.errors import UsageError, VersionError
from headrace.integrations.common import schedules_rate
from headrace.loader import Loader


def check_deepspeed(accelerator: Any, loader: Loader) -> None:
    if accelerator.distributed_type != "DEEPSPEED":
        return
    job = loader.job
    if schedules_rate(job) and "scheduler" in accelerator.state.deepspeed_plugin.deepspeed_config:
        raise UsageError("the job has `lr`, and DeepSpeed's configuration has a `scheduler`; keep one of them")
    ramps = job.ramp is not None and job.ramp.of == "accumulate"
    settings = [(job.accumulate, job.ranks), *((own.accumulate, own.ranks) for own in job.changes)]
    stated = any((accumulate or 1) > 1 or (ranks or 0) > loader.world_size for accumulate, ranks in settings)
    if stated or ramps or job.mix.mode == "together":
        check_several_batches(accelerator)


def check_several_batches(accelerator: Any) -> None:
    """For a run in which a step has more than one batch on a rank."""
    if accelerator.distributed_type != "DEEPSPEED":
        return
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    zero = config.get("zero_optimization", {})
    offloaded = zero.get("cpu_offload") or (zero.get("offload_optimizer") or {}).get("device", "none") != "none"
    if zero.get("stage") not in (1, 2) or not offloaded:
        return
    version = importlib.metadata.version("deepspeed")
    if [int(part) for part in re.findall(r"\d+", version)[:2]] < [0, 19]:
        raise VersionError(
            f"with ZeRO-{zero['stage']} and an offloaded optimizer, DeepSpeed {version} would train on only the last "
            "batch of each step; upgrade it to 0.19 or later, or use ZeRO-3, or remove `offload_optimizer`"
        )


def tensor_parallel_size(accelerator: Any) -> int:
    if accelerator.distributed_type != "DEEPSPEED":
        return 1
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    return int(config.get("tensor_parallel", {}).get("autotp_size") or 1)
