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
RUN python3 -m venv /opt/foredraft
ENV PATH=/opt/foredraft/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1
WORKDIR /src

# llama.cpp takes minutes to compile, so its layer depends on no file of the project.
ARG LLAMA_CPP_PYTHON=0.3.38
# Named one by one, since ggml turns them all off whenever SOURCE_DATE_EPOCH is set.
ARG CPU_FLAGS="-DGGML_SSE42=ON -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_BMI2=ON -DGGML_FMA=ON -DGGML_F16C=ON"
ARG BACKEND_FLAGS=""
RUN CMAKE_ARGS="-DLLAVA_BUILD=ON -DGGML_RPC=ON -DGGML_RPC_RDMA=OFF -DGGML_NATIVE=OFF -DGGML_OPENMP=ON ${CPU_FLAGS} ${BACKEND_FLAGS}" \
    pip wheel --no-deps --no-binary llama-cpp-python --wheel-dir wheels \
        "llama-cpp-python==${LLAMA_CPP_PYTHON}"

COPY pyproject.toml hatch_build.py README.md ./
COPY recipes recipes
COPY webui webui
COPY server server
# hadolint ignore=DL3013
RUN pip install wheels/*.whl .

FROM ${RUNTIME_IMAGE}
ARG RUNTIME_PACKAGES=""
# hadolint ignore=DL3008,SC2086
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates libgomp1 python3 ${RUNTIME_PACKAGES} \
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
