#!/bin/sh
# TRAM on ImageNet, with DDP over two nodes of four GPUs.
# IMAGE=... STORE=s3://... k8s/examples/train.sh | kubectl apply -f -
cbm k8s render --image "${IMAGE:?}" --nodes 2 --gpus 4 -- \
  train imagenet/tram --data "${STORE:?}/imagenet-relabelled" --out "$STORE/runs/tram" --min-workers 4
