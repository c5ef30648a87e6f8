# Targets: cpu (the default) and cuda serve; train also trains, imports and exports.
# BASE is any glibc image with Python 3.14 and venv.
ARG BASE=docker.io/library/python:3.14-slim-bookworm

FROM ${BASE} AS environment
# Kernels are compiled into the image, so they must suit whichever processor runs it.
ENV PATH=/opt/ctrserve/bin:$PATH NUMBA_CPU_NAME=generic

FROM environment AS builder
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/ctrserve

FROM builder AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /dist /source && cp /source/deploy/image/* /dist

FROM builder AS train-packages
# PyPI's torch brings gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY deploy/locks/train.txt /lock.txt
RUN pip install --no-deps --index-url "$TORCH_INDEX" --constraint /lock.txt torch \
    && pip install --no-deps --requirement /lock.txt && pip check
COPY --from=wheel /dist /dist
RUN sh /dist/install.sh

FROM builder AS cuda-packages
COPY deploy/locks/cuda.txt /lock.txt
RUN pip install --no-deps --requirement /lock.txt && pip check
COPY --from=wheel /dist /dist
RUN sh /dist/install.sh

FROM builder AS cpu-packages
COPY deploy/locks/cpu.txt /lock.txt
RUN pip install --no-deps --requirement /lock.txt && pip check
COPY --from=wheel /dist /dist
RUN sh /dist/install.sh

FROM environment AS runtime
RUN useradd --uid 10001 --user-group --home-dir /tmp ctrserve \
    && install --directory --owner ctrserve --group ctrserve /models /work
ENV CTRSERVE_STORE=/models CTRSERVE_HOST=0.0.0.0 NUMBA_CACHE_DIR=/tmp/kernels
USER 10001:10001
WORKDIR /work
# The only place that is written to. As a volume it stays writable, and on disk, under --read-only.
VOLUME /tmp
EXPOSE 8000
HEALTHCHECK --interval=5s --timeout=4s --start-period=120s \
    CMD ["python", "-I", "-S", "/opt/ctrserve/healthcheck.py"]
ENTRYPOINT ["sh", "/opt/ctrserve/entrypoint.sh"]
CMD ["serve"]

FROM runtime AS train
COPY --from=train-packages /opt/ctrserve /opt/ctrserve
# torch otherwise needs the user's name, which one given with --user does not have.
ENV TORCHINDUCTOR_CACHE_DIR=/tmp/torch
HEALTHCHECK NONE
CMD ["--help"]

FROM runtime AS cuda
COPY --from=cuda-packages /opt/ctrserve /opt/ctrserve
ENV CTRSERVE_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not update the linker's cache as NVIDIA's toolkit does.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin

FROM runtime AS cpu
COPY --from=cpu-packages /opt/ctrserve /opt/ctrserve
