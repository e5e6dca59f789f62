# From the repository's root: docker build -f cluster/Dockerfile -t tokenlift:0.1.0 .
FROM python:3.12-slim-bookworm

# Triton compiles its launchers at run time, so the compiler stays. KubeRay's probes use wget, and
# `ray up` uses ssh and rsync.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# On Linux, PyPI's torch brings the CUDA 13 libraries with it. The host needs driver 580 or later.
RUN pip install --no-cache-dir torch==2.13.0

COPY pyproject.toml CMakeLists.txt README.md /source/
COPY app /source/app
COPY kernels /source/kernels
RUN pip install --no-cache-dir /source && rm -rf /source

RUN useradd --create-home --uid 1000 tokenlift && install -d -o tokenlift /weights /state
USER 1000
WORKDIR /home/tokenlift
ENV HF_HOME=/weights XDG_STATE_HOME=/state RAY_USAGE_STATS_ENABLED=0
# NVIDIA's container runtime shows no GPU without the first two. GKE mounts its driver at the third.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# The request log is kept here.
VOLUME /state

# A public address needs a key: docker run --gpus all -e TOKENLIFT_SERVER_KEY -p 8000:8000 tokenlift:0.1.0
RUN tokenlift init && sed -i \
    's/^    tenants: .*/    tenants: [{name: default, api_key_env: TOKENLIFT_SERVER_KEY, operator: true}]/' \
    serve_config.yaml
EXPOSE 8000
CMD ["tokenlift", "serve", "--config", "serve_config.yaml", "--host", "0.0.0.0"]
