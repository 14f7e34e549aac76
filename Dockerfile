# A CUDA training image. PyPI's torch brings the CUDA libraries; the host provides the driver, 580 or later.
# The base image refuses an older driver, and that torch has no kernels for a V100 or older. For either, build with
#   --build-arg CUDA=12.6.3 --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126
ARG CUDA=13.0.1
FROM nvidia/cuda:${CUDA}-base-ubuntu24.04

# The compilers and Python's headers are for the kernels that torch compiles.
# Ubuntu removes superseded package versions, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends fonts-dejavu-core g++ gcc python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --create-home --uid 10001 detfit
ENV PATH=/opt/venv/bin:$PATH

WORKDIR /opt/detfit
COPY constraints.txt ./
ARG TORCH_INDEX
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} -r constraints.txt
COPY pyproject.toml README.md LICENSE ./
COPY configs configs
COPY detfit detfit
RUN pip install --no-cache-dir -c constraints.txt ".[transformers,smp,onnx,heif,video,s3,gcs,optuna,mlflow,wandb]"

USER 10001
WORKDIR /home/detfit
ENTRYPOINT ["detfit"]
CMD ["--help"]
