# docker build -t distamp .                                          for GPUs, with NCCL
# docker build -t distamp --build-arg BASE_IMAGE=debian:12-slim .    for CPUs
# docker run --gpus all --shm-size 1g -v runs:/app/runs distamp launch/local.sh configs/quickstart.yaml
#
# A base needs apt and the glibc of Debian 12 or later. One that sets CUDA_VERSION gets the GPU build.
ARG BASE_IMAGE=nvidia/cuda:12.9.1-devel-ubuntu24.04
# CUDA's libraries come with TensorFlow, so nvidia/cuda:12.9.1-base-ubuntu24.04 here makes a smaller image.
ARG RUNTIME_IMAGE=${BASE_IMAGE}
# No image with CUDA 12 has this Python in its archive, so it is copied from this one's /usr/local.
ARG PYTHON_IMAGE=python:3.14-slim-bookworm

FROM ${PYTHON_IMAGE} AS python

FROM ${BASE_IMAGE} AS build
COPY --from=python /usr/local /usr/local
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    ca-certificates g++ make libsqlite3-0
RUN /usr/local/bin/python3.14 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_CONSTRAINT=/app/requirements.lock PIP_NO_CACHE_DIR=1
WORKDIR /app
# Only what each step reads, so that a change to a model or a config repeats neither.
COPY pyproject.toml requirements.lock ./
RUN mkdir distamp && touch README.md distamp/__init__.py && pip install --editable .
COPY distamp/__init__.py distamp/errors.py distamp/
COPY distamp/cli distamp/cli
COPY distamp/cluster distamp/cluster
COPY distamp/internals distamp/internals
RUN distamp setup ${CUDA_VERSION:+--cuda}

FROM ${RUNTIME_IMAGE}
# Without the verbs library and its drivers, NCCL passes over InfiniBand and takes TCP.
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    ca-certificates libsqlite3-0 libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/* && useradd --create-home distamp
COPY --from=python /usr/local /usr/local
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
COPY . /app
RUN install -d -o distamp /app/runs
WORKDIR /app
USER distamp
CMD ["launch/local.sh"]
