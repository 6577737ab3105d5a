#!/usr/bin/env bash
#SBATCH --job-name=headrace --nodes=3 --ntasks-per-node=1 --cpus-per-task=16 --time=2-00:00:00
#
# Runs the service on CPU nodes of its own. Submit it from the repository's root, in an environment that has
# `headrace[server]`; the arguments go to `headrace serve`:
#
#   sbatch deploy/slurm.sh --cache /shared/cache --data-root /shared/data --token-file ~/token --insecure
set -euo pipefail
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
(( ${#nodes[@]} >= 3 )) || { echo "it takes three nodes: Ray's head, the service and a worker" >&2; exit 2; }
head=${nodes[0]}:6379
node=$SLURM_SUBMIT_DIR/deploy/node.sh
RAY_AUTH_TOKEN=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

on() { srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$1" "$node" "${@:2}"; }

on "${nodes[0]}" head &
for _ in {1..60}; do ray health-check --address "$head" 2> /dev/null && break || sleep 2; done
for worker in "${nodes[@]:2}"; do
    on "$worker" worker "$head" --num-cpus="$SLURM_CPUS_PER_TASK" &
done
echo "trainers connect to ${nodes[1]}:7070"
# Slurm ends the other steps when this one does.
on "${nodes[1]}" serve "$head" --host=0.0.0.0 "$@"
