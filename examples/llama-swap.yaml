# A config for llama-swap. Each model is planned at every swap, for the memory that is free then.
models:
  chat:
    cmd: llamafit serve /models/chat.gguf -c 16k --quiet --host 127.0.0.1 --port ${PORT}
    ttl: 600
  long-context:
    cmd: llamafit serve /models/long.gguf -np 1 --quiet --host 127.0.0.1 --port ${PORT}
    ttl: 600
