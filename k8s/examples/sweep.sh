#!/bin/sh
# The CUB grid on four GPUs, with two trials on each.
# IMAGE=... STORE=s3://... k8s/examples/sweep.sh | kubectl apply -f -
cbm k8s render --image "${IMAGE:?}" --nodes 4 --gpus 1 -- \
  sweep cub --data "${STORE:?}/cub" --out "$STORE/sweeps/cub" --gpus-per-worker 0.5
