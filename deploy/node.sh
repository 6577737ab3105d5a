#!/usr/bin/env bash
# Runs one machine of a Headrace cluster, in the foreground. Compose, Kubernetes and Slurm all use it.
#
#   node.sh head [RAY FLAG...]               Ray's head, on port 6379
#   node.sh worker HEAD:6379 [RAY FLAG...]   prepares data and hosts feeders
#   node.sh serve HEAD:6379 [FLAG...]        joins the cluster, as a Ray driver must, and runs `headrace serve`
set -euo pipefail
# Whoever can reach an open Ray can run code on it.
: "${RAY_AUTH_TOKEN:?set RAY_AUTH_TOKEN to the same secret on every machine}"
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off RAY_worker_niceness=0
# Set it to false, on every machine, to let S3 be reached with the machine's own role.
export AWS_EC2_METADATA_DISABLED="${AWS_EC2_METADATA_DISABLED:-true}"
# Ray's sockets lie below this folder, and a socket's path is short. Schedulers often set a long TMPDIR.
export RAY_TMPDIR=${RAY_TMPDIR:-${TMPDIR:-/tmp}}
if (( $(printf %s "$RAY_TMPDIR" | wc -c) > 34 )); then
    echo "node.sh: $RAY_TMPDIR is too long for Ray's sockets, so Ray keeps its files in /tmp" >&2
    RAY_TMPDIR=/tmp
fi
# Only small records pass through Ray's object store.
store=--object-store-memory=268435456

case "${1:-}" in
head)
    # A head asks cloud metadata addresses where it is, unless it finds this file. It runs no task that needs HOME.
    HOME=$(mktemp -d)
    echo '{}' > "$HOME/ray_bootstrap_config.yaml"
    exec ray start --block --head --port=6379 --num-cpus=0 --include-dashboard=false $store "${@:2}"
    ;;
worker)
    exec ray start --block --address="${2:?give the head as HOST:PORT}" $store "${@:3}"
    ;;
serve)
    ray start --address="${2:?give the head as HOST:PORT}" --num-cpus=0 $store
    exec headrace serve --ray-address="$2" "${@:3}"
    ;;
*)
    sed -n '2,6s/^# \{0,1\}//p' "$0" >&2
    exit 2
    ;;
esac
