# llamafit on llama.cpp's official server image. The project's tests run the last two lines against
# a local build, but the image itself has not been built by them.
#
# From the root of the repository:
#   docker build -f examples/Dockerfile -t llamafit .
#   docker run --name llm --gpus all --memory 5g -p 127.0.0.1:8080:8080 -v ~/models:/models:ro \
#     -v llamafit:/root/.local/state/llamafit llamafit /models/model.gguf -c 32k --ram 4.8G
#   docker exec llm llamafit status
#
# `llamafit explain model.gguf -c 32k --details` has the sizes for --ram and --memory. These save one
# full conversation of Llama 3.1 8B on a 12 GB card. It also runs with 0.6G and 0.8G. The volume
# keeps the history of launches, and what they taught.
#
# For another backend, give --build-arg IMAGE=ghcr.io/ggml-org/llama.cpp:server-vulkan, or :server
# for the CPU.
ARG IMAGE=ghcr.io/ggml-org/llama.cpp:server-cuda
FROM ${IMAGE}

# llamafit needs Python 3.11 or later, which Ubuntu has had since 24.04.
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md /src/
COPY llamafit /src/llamafit
RUN python3 -m venv /opt/llamafit && /opt/llamafit/bin/pip install --no-cache-dir /src \
    && ln -s /opt/llamafit/bin/llamafit /usr/local/bin/

# The image listens on 0.0.0.0, and its health check asks port 8080. llamafit becomes the server,
# so `docker stop` reaches llama-server itself.
ENV LLAMAFIT_SERVER=/app/llama-server LLAMA_ARG_PORT=8080
ENTRYPOINT ["/opt/llamafit/bin/llamafit", "serve"]
