#!/bin/sh
# The 16 models label ImageNet, on eight GPUs.
# IMAGE=... STORE=s3://... k8s/examples/relabel.sh | kubectl apply -f -
cbm k8s render --image "${IMAGE:?}" --nodes 8 --gpus 1 -- \
  relabel "${STORE:?}/imagenet" --out "$STORE/imagenet-relabelled"
