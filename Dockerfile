# docs/deploy.md lists the build arguments for each GPU back end.
ARG BUILD_IMAGE=debian:bookworm-slim
ARG RUNTIME_IMAGE=debian:bookworm-slim

# Distributions drop old versions of their packages, so pinning them (DL3008) would break builds.
FROM ${BUILD_IMAGE} AS build
ARG BUILD_PACKAGES=""
# hadolint ignore=DL3008,SC2086
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates python3 python3-venv ${BUILD_PACKAGES} \
    && rm -rf /var/lib/apt/lists/*
ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1
WORKDIR /src

# The wheels of `make dist`. llama.cpp takes long to compile, so its layer depends only on scripts/.
ARG LLAMA_CPP_PYTHON=0.3.38
ARG CPUS=""
ARG BACKEND_FLAGS=""
COPY scripts scripts
RUN CMAKE_ARGS="${BACKEND_FLAGS}" python3 scripts/dist.py --only bindings --cpus "${CPUS}" \
        --pin "llama-cpp-python==${LLAMA_CPP_PYTHON}"

COPY pyproject.toml hatch_build.py README.md ./
COPY recipes recipes
COPY webui webui
COPY server server
RUN python3 scripts/dist.py --only foredraft \
    && python3 -m venv /opt/foredraft \
    && /opt/foredraft/bin/pip install dist/*.whl

FROM ${RUNTIME_IMAGE}
ARG RUNTIME_PACKAGES=""
# hadolint ignore=DL3008,SC2086
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates python3 ${RUNTIME_PACKAGES} \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 foredraft \
    && useradd --no-log-init --uid 10001 --gid 10001 --home-dir /data foredraft \
    && install -d -o 10001 -g 10001 /data
COPY --from=build /opt/foredraft /opt/foredraft

# On this address the server refuses to start without FOREDRAFT_API_KEY.
ENV PATH=/opt/foredraft/bin:$PATH \
    FOREDRAFT_HOST=0.0.0.0 \
    FOREDRAFT_PORT=8000 \
    FOREDRAFT_HOME=/data \
    HF_HOME=/data/huggingface
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
# The first start downloads the model.
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m \
    CMD ["python3", "-I", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['FOREDRAFT_PORT'])); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["foredraft"]
CMD ["serve"]
