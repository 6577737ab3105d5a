#!/usr/bin/env bash
# Prints fresh secrets for Compose or Kubernetes: (umask 077; deploy/secrets.sh > .env)
set -euo pipefail
for name in HEADRACE_TOKEN HEADRACE_STATUS_TOKEN RAY_AUTH_TOKEN GRAFANA_PASSWORD S3_SECRET_KEY; do
    echo "$name=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"
done
