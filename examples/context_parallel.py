"""Context parallelism: two processes read the same batches, and each works on its part of every sequence.

torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

The attention here gathers all keys and values, which is the simplest kind. Ring attention takes the same shards.
"""

import torch
import torch.distributed as distributed
import toy
from torch.distributed._functional_collectives import all_gather_single
from torch.nn.parallel import DistributedDataParallel
from transformers import AttentionInterface

import headrace
from headrace.integrations.evaluation import mean_loss


def gathered_attention(module, query, key, value, mask, *, scaling, position_ids, **_):
    keys, values = (all_gather_single(own, 2, distributed.group.WORLD) for own in (key, value))
    key_positions = all_gather_single(position_ids, 1, distributed.group.WORLD)
    visible = key_positions[:, None, None, :] <= position_ids[:, None, :, None]
    output = torch.nn.functional.scaled_dot_product_attention(query, keys, values, visible, scale=scaling)
    return output.transpose(1, 2), None


output, device = toy.parser().parse_args().output, toy.device()
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
peer, peers = distributed.get_rank(), distributed.get_world_size()
AttentionInterface.register("gathered", gathered_attention)
network = toy.model().to(device)
network.set_attn_implementation("gathered")
model = DistributedDataParallel(network)  # averages the gradients over the peers, as `shard.weight` expects
optimizer = headrace.optim.adamw(model, lr=1e-2, weight_decay=0.01)

with headrace.Loader(toy.job(output), split_size=peers, device=device) as loader:
    schedule = headrace.optim.scheduler(optimizer, loader)
    for step in loader:
        for batch in step.no_sync(model):
            shard = batch.context_shard(peer, peers)
            (model(**shard).loss * shard.weight).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()
    shards = ([batch.context_shard(peer, peers) for batch in step] for step in loader.eval("valid"))
    toy.report(loader.position, mean_loss(shards, lambda shard: model(**shard).loss))

distributed.destroy_process_group()
