# One image for Ray's head, its workers and MLflow. Build it from the repository's root, with --platform linux/amd64.
# PyTorch's default wheels bring CUDA along. For a much smaller CPU image, set TORCH_INDEX to its index of CPU wheels.
FROM mambaorg/micromamba:2 AS turbojpeg
RUN micromamba install --yes --name base --override-channels --channel conda-forge 'libjpeg-turbo>=3'

FROM python:3.11-slim-bookworm
COPY --from=turbojpeg /opt/conda/lib/libturbojpeg.so.0 /usr/local/lib/
RUN ldconfig

# g++ is for compile=true, and wget for KubeRay's own health checks.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/cbm/constraints.txt
COPY constraints.txt /opt/cbm/
ARG TORCH_INDEX
# That index has only some versions of PyTorch's dependencies, so the next install takes those from the usual one.
RUN pip install ${TORCH_INDEX:+--no-deps --index-url "$TORCH_INDEX"} torch torchvision

COPY . /opt/cbm/source
# --build-arg FFCV=1 adds FFCV.
ARG FFCV
RUN pip install '/opt/cbm/source[server,dicom,gcs,heic,transformers]' \
    && if [ -n "$FFCV" ]; then /opt/cbm/source/scripts/install-ffcv; fi \
    && rm -r /opt/cbm/source

# With that file in its home, Ray does not ask metadata addresses which cloud it is on.
RUN useradd --uid 1000 --create-home cbm && echo '{}' > /home/cbm/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled: \
    MLFLOW_DISABLE_TELEMETRY=true HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=true
# Where some clusters, such as GKE, mount the GPU's driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/cbm
CMD ["cbm", "--help"]
