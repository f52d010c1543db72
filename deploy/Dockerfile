# Linted, but never built or run by the project. From the repository root:
#   docker build -f deploy/Dockerfile -t lockstep .
#   docker run --gpus all -p 127.0.0.1:8000:8000 -v lockstep-models:/models lockstep serve hf:Qwen/Qwen3-8B --host 0.0.0.0
# For the CPU alone, add --build-arg BUILDER=ubuntu:24.04.
ARG BUILDER=nvidia/cuda:13.0.1-devel-ubuntu24.04

# hadolint ignore=DL3006
FROM ${BUILDER} AS build
WORKDIR /source
COPY tools/install-packages tools/
RUN tools/install-packages build
COPY . .
RUN make install PREFIX=/opt/lockstep

# The CUDA runtime is inside the program, and the container runtime brings the driver.
FROM ubuntu:24.04
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libcurl4t64 \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /models
COPY --from=build /opt/lockstep /usr/local
# Weights that do not fit in memory go to a scratch file in TMPDIR. GKE mounts the driver without telling the loader.
ENV HF_HOME=/models TMPDIR=/models NVIDIA_DRIVER_CAPABILITIES=compute LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
VOLUME /models
EXPOSE 8000
ENTRYPOINT ["lockstep"]
CMD ["--help"]
