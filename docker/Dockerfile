# uniter with DeepSpeed and detectron2. The image has CUDA's libraries, and the host its driver.
#
#   docker build --file docker/Dockerfile --tag uniter .
FROM mambaorg/micromamba:2.5.0

ARG VARIANT=cuda

# The base image's entry point activates ENV_NAME. PATH serves runtimes that skip entry points.
ENV ENV_NAME=uniter \
    PATH=/opt/conda/envs/uniter/bin:/opt/uniter/launch:$PATH \
    CUDA_HOME=/opt/conda/envs/uniter \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

COPY --chown=$MAMBA_USER:$MAMBA_USER . /opt/uniter
RUN PIP_NO_CACHE_DIR=1 /opt/uniter/docker/install.sh "$VARIANT" /opt/conda/envs/uniter \
    && micromamba clean --all --yes

WORKDIR /workspace
CMD ["uniter", "--help"]
