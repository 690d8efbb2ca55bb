# Two targets, `demo` (CPU) and `spark` (GB10), each in three stages: system, engine (the locked wheels), project.
# It needs BuildKit, and nothing newer than the one in Docker Engine 20.10. See docs/image.md.

ARG DEMO_BASE_IMAGE=python:3.12-slim@sha256:05cda9777409a9c3ffddd94a4c476b79f0769a0b4857f0c7ed9226b6800b0d6f
ARG SPARK_BASE_IMAGE=nvidia/cuda:13.2.1-devel-ubuntu24.04@sha256:44a9504c6dfb50b1241464241b02a93871928f373de6f5a644cf5fe9f080aa63

# An image built earlier can take the place of a stage. `sparkserve image build` does that, so that the
# installed wheels outlive Docker's build cache.
ARG DEMO_SYSTEM_IMAGE=demo-system
ARG DEMO_ENGINE_IMAGE=demo-engine
ARG SPARK_SYSTEM_IMAGE=spark-system
ARG SPARK_ENGINE_IMAGE=spark-engine


FROM ${DEMO_BASE_IMAGE} AS demo-system
RUN command -v g++ || { apt-get update && apt-get install -y --no-install-recommends g++ libnuma1 \
    && rm -rf /var/lib/apt/lists/*; }

FROM ${DEMO_SYSTEM_IMAGE} AS demo-engine
RUN --mount=source=wheels.lock,target=/build/wheels.lock \
    --mount=source=entrypoint/sparkserve/image/steps,target=/build/steps \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ca-bundle \
    sh /build/steps/install_wheels.sh

FROM ${DEMO_ENGINE_IMAGE} AS demo
ARG DEMO_BASE_IMAGE
ARG BASE_ID=${DEMO_BASE_IMAGE}
ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    CUTE_DSL_ARCH=sm_121a
# One layer, not COPY and RUN: some storage drivers walk the whole image for each layer.
RUN --mount=target=/build cp -RL /build /opt/sparkserve \
    && PYTHONPATH=/opt/sparkserve/entrypoint python -B -m sparkserve.image.finish demo "$BASE_ID"
ENTRYPOINT ["/opt/venv/bin/python", "-P", "-m", "sparkserve", "entrypoint"]


FROM ${SPARK_BASE_IMAGE} AS spark-system
# Ubuntu's archive as it was at this time. Move it with the base: it must not be older. `none` uses the
# base's ordinary sources.
ARG APT_SNAPSHOT=20261224T000000Z
ENV CUDA_HOME=/usr/local/cuda
RUN --mount=source=entrypoint/sparkserve/image/steps/spark_system.sh,target=/build/spark_system.sh \
    sh /build/spark_system.sh

FROM ${SPARK_SYSTEM_IMAGE} AS spark-engine
RUN --mount=source=wheels.lock,target=/build/wheels.lock \
    --mount=source=entrypoint/sparkserve/image/steps,target=/build/steps \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=ca-bundle \
    sh /build/steps/install_wheels.sh
RUN --mount=source=entrypoint/sparkserve/image/steps/spark_imports.sh,target=/build/spark_imports.sh \
    sh /build/spark_imports.sh

FROM ${SPARK_ENGINE_IMAGE} AS spark
ARG SPARK_BASE_IMAGE
ARG APT_SNAPSHOT
ARG BASE_ID="${SPARK_BASE_IMAGE}${APT_SNAPSHOT:+ apt=$APT_SNAPSHOT}"
# Unbounded compile jobs exhaust the unified memory. The base's own driver requirement is off because the
# entrypoint checks the driver, and knows when forward compatibility is enough.
ENV PATH=/opt/venv/bin:/usr/local/cuda/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    CUTE_DSL_ARCH=sm_121a \
    MAX_JOBS=2 \
    FLASHINFER_NVCC_THREADS=1 \
    NVIDIA_DISABLE_REQUIRE=1
RUN --mount=target=/build cp -RL /build /opt/sparkserve \
    && PYTHONPATH=/opt/sparkserve/entrypoint python -B -m sparkserve.image.finish spark "$BASE_ID"
ENTRYPOINT ["/opt/venv/bin/python", "-P", "-m", "sparkserve", "entrypoint"]
