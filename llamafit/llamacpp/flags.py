"""The flags of llama-server that llamafit understands, under all their names."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llamafit.llamacpp import values
from llamafit.llamacpp.cache_types import CACHE_TYPES
from llamafit.llamacpp.request import Override
from llamafit.units import INT32_MAX, parse_tokens


class Flag(NamedTuple):
    key: str  # a setting of the Request, such as `cache.context`; or a plain word, if it has none
    names: tuple[str, ...]
    variables: tuple[str, ...]
    read: Callable[[str], Any] | None  # None for a switch
    on: Any = True  # what a switch sets
    off_names: tuple[str, ...] = ()


def _variables(names: str) -> tuple[str, ...]:
    """A leading $ marks a name that lacks the usual prefix."""
    return tuple(n[1:] if n[0] == "$" else f"LLAMA_ARG_{n}" for n in names.split())


def _value(key: str, names: str, variables: str = "", read: Callable[[str], Any] = str) -> Flag:
    return Flag(key, tuple(names.split()), _variables(variables), read)


def _switch(key: str, names: str, variables: str = "", off: str = "", on: Any = True) -> Flag:
    return Flag(key, tuple(names.split()), _variables(variables), None, on, tuple(off.split()))


_cache_type = values.one_of(*CACHE_TYPES)
_load_mode = values.one_of("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")
_MAP_KINDS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v")
_all_experts = (Override(values.EXPERT_TENSORS, "CPU"),)
_first_experts = values.first_blocks(values.EXPERT_TENSORS)

# fmt: off
# These shape the tables of the probe, and are the only ones that it is given.
PROBED = (
    # First, since other flags name its devices.
    _value("placement.rpc", "--rpc", "RPC", values.endpoints),
    _value("cache.context", "-c --ctx-size", "CTX_SIZE", parse_tokens),
    _value("cache.slot_context", "--kv-unified-per-slot", "KV_UNIFIED_PER_SLOT", parse_tokens),
    _value("batch.size", "-b --batch-size", "BATCH", values.batch),
    _value("batch.ubatch", "-ub --ubatch-size", "UBATCH", values.ubatch),
    _value("cache.slots", "-np --parallel", "N_PARALLEL", values.slots),
    _switch("cache.shared", "-kvu --kv-unified", "KV_UNIFIED KV_SPLIT", "-no-kvu --no-kv-unified"),
    _value("cache.type_k", "-ctk --cache-type-k", "CACHE_TYPE_K", _cache_type),
    _value("cache.type_v", "-ctv --cache-type-v", "CACHE_TYPE_V", _cache_type),
    _value("cache.flash", "-fa --flash-attn", "FLASH_ATTN", values.on_off_auto),
    _switch("cache.swa_full", "--swa-full", "SWA_FULL"),
    _switch("cache.offload", "-kvo --kv-offload", "KV_OFFLOAD", "-nkvo --no-kv-offload"),
    _switch("outputs.embeddings", "--embeddings --embedding", "EMBEDDINGS"),
    _switch("reranking", "--reranking --rerank", "RERANKING"),
    _value("outputs.pooling", "--pooling", "POOLING"),
    _switch("outputs.backend_sampling", "-bs --backend-sampling", "BACKEND_SAMPLING"),
    _value("model.key_overrides", "--override-kv", "", values.key_overrides),
    _value("placement.gpu_layers", "-ngl --gpu-layers --n-gpu-layers", "N_GPU_LAYERS",
           values.layers),
    _value("placement.split", "--tensor-split -ts", "TENSOR_SPLIT", values.numbers),
    _value("placement.split_mode", "-sm --split-mode", "SPLIT_MODE",
           values.one_of("layer", "none", "row", "tensor")),
    _value("placement.main_gpu", "-mg --main-gpu", "MAIN_GPU", values.whole_number(-1)),
    _value("placement.devices", "--device -dev", "DEVICE", values.devices),
    _value("placement.overrides", "-ot --override-tensor", "OVERRIDE_TENSOR", values.overrides),
    _switch("placement.overrides", "--cpu-moe -cmoe", "CPU_MOE", on=_all_experts),
    _value("placement.overrides", "--n-cpu-moe -ncmoe", "N_CPU_MOE", _first_experts),
    _value("placement.overrides", "--n-cpu-ffn -ncffn", "N_CPU_FFN",
           values.first_blocks(values.DENSE_TENSORS)),
    _value("host_weights.expert_cache_mib", "--moe-cache-mib", "MOE_CACHE_MIB",
           values.whole_number(0)),
    _value("host_weights.lazy_mode", "--lazy-mode -lzm", "LAZY_MODE",
           values.one_of("auto", "on", "off")),
    _switch("host_weights.op_offload", "--op-offload", "", "--no-op-offload"),
    _switch("host_weights.no_host", "--no-host", "NO_HOST"),
    _switch("host_weights.repack", "--repack", "REPACK", "--no-repack -nr"),
    _value("draft.kinds", "--spec-type", "SPEC_TYPE", values.words),
    _switch("draft.kinds", "--spec-default", on=("ngram-mod",)),
    _value("draft.ngram_tokens", "--spec-ngram-mod-n-max", "", values.drafted_by("ngram-mod")),
    _value("draft.ngram_tokens", "--spec-ngram-size-m", "", values.drafted_by(*_MAP_KINDS)),
    *(_value("draft.ngram_tokens", f"--spec-{kind}-size-m", "", values.drafted_by(kind))
      for kind in _MAP_KINDS),
    _value("draft.tokens", "--spec-draft-n-max --draft-max --draft --draft-n",
           "SPEC_DRAFT_N_MAX DRAFT_MAX", values.whole_number(0, 4096)),
)

_OTHER = (
    _value("model.path", "-m --model", "MODEL"),
    _value("model.url", "-mu --model-url", "MODEL_URL"),
    _value("model.repo", "-hf -hfr --hf-repo", "HF_REPO"),
    _value("model.repo_file", "--hf-file -hff", "HF_FILE"),
    _value("hub.token", "--hf-token -hft"),
    _switch("hub.offline", "--offline", "OFFLINE $LLAMA_OFFLINE"),
    _value("docker_repo", "-dr --docker-repo", "DOCKER_REPO"),
    _value("models_dir", "--models-dir", "MODELS_DIR"),
    _value("models_preset", "--models-preset", "MODELS_PRESET"),
    _value("models_max", "--models-max", "MODELS_MAX", values.whole_number(0)),
    _value("fit", "--fit -fit", "FIT"),
    _value("placement.margins_mib", "--fit-target -fitt", "FIT_TARGET", values.margins),
    _switch("cache.shift", "--context-shift", "CONTEXT_SHIFT", "--no-context-shift"),
    _value("rope_scale", "--rope-scale", "ROPE_SCALE"),
    _value("rope_freq_scale", "--rope-freq-scale", "ROPE_FREQ_SCALE"),
    _value("cache.reuse_tokens", "--cache-reuse", "CACHE_REUSE", values.count),
    _value("cache.least_context", "--fit-ctx -fitc", "FIT_CTX", parse_tokens),
    _value("host_caches.checkpoints", "--ctx-checkpoints -ctxcp --swa-checkpoints",
           "CTX_CHECKPOINTS SWA_CHECKPOINTS", values.count),
    _value("host_caches.cache_ram_mib", "--cache-ram -cram", "CACHE_RAM", values.mebibytes),
    _switch("host_weights.mmap", "--mmap", "MMAP", "--no-mmap"),
    _switch("host_weights.mlock", "--mlock", "MLOCK"),
    _switch("host_weights.direct_io", "--direct-io -dio", "DIO", "--no-direct-io -ndio"),
    _value("host_weights.load_mode", "--load-mode -lm", "LOAD_MODE", _load_mode),

    _value("projector.path", "--mmproj -mm", "MMPROJ"),
    _value("projector.url", "--mmproj-url -mmu", "MMPROJ_URL"),
    _switch("projector.automatic", "--mmproj-auto", "MMPROJ_AUTO", "--no-mmproj --no-mmproj-auto"),
    _switch("projector.offload", "--mmproj-offload", "MMPROJ_OFFLOAD", "--no-mmproj-offload"),
    _value("projector.device", "--mmproj-device -mmdev", "$MTMD_BACKEND_DEVICE"),
    _value("projector.image_tokens", "--image-max-tokens", "IMAGE_MAX_TOKENS",
           values.whole_number(-1)),
    _value("projector.batch_tokens", "--mtmd-batch-max-tokens", "MTMD_BATCH_MAX_TOKENS",
           values.count),
    _value("adapters.loras", "--lora", "", values.paths),
    _value("adapters.loras", "--lora-scaled", "", values.scaled_paths),
    _value("adapters.control_vectors", "--control-vector", "", values.paths),
    _value("adapters.control_vectors", "--control-vector-scaled", "", values.scaled_paths),

    _value("draft.path", "-md --model-draft --spec-draft-model", "MODEL_DRAFT SPEC_DRAFT_MODEL"),
    _value("draft.repo", "-hfd -hfrd --hf-repo-draft --spec-draft-hf",
           "HFD_REPO SPEC_DRAFT_HF_REPO"),
    _value("draft.context", "-cd --ctx-size-draft --spec-draft-ctx-size",
           "CTX_SIZE_DRAFT SPEC_DRAFT_CTX_SIZE", parse_tokens),
    _value("draft.gpu_layers", "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl",
           "N_GPU_LAYERS_DRAFT", values.layers),
    _value("draft.ubatch", "--spec-draft-n-ubatch", "SPEC_DRAFT_N_UBATCH", values.whole_number(0)),
    _switch("draft.backend_sampling", "--spec-draft-backend-sampling",
            "SPEC_DRAFT_BACKEND_SAMPLING", "--no-spec-draft-backend-sampling"),
    _value("draft.devices", "--device-draft -devd --spec-draft-device", "", values.devices),
    _value("draft.type_k", "-ctkd --cache-type-k-draft --spec-draft-type-k",
           "CACHE_TYPE_K_DRAFT SPEC_DRAFT_CACHE_TYPE_K", _cache_type),
    _value("draft.type_v", "-ctvd --cache-type-v-draft --spec-draft-type-v",
           "CACHE_TYPE_V_DRAFT SPEC_DRAFT_CACHE_TYPE_V", _cache_type),
    _value("draft.overrides", "-otd --override-tensor-draft --spec-draft-override-tensor", "",
           values.overrides),
    _switch("draft.overrides", "-cmoed --cpu-moe-draft --spec-draft-cpu-moe",
            "CPU_MOE_DRAFT SPEC_DRAFT_CPU_MOE", on=_all_experts),
    _value("draft.overrides", "-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe",
           "N_CPU_MOE_DRAFT SPEC_DRAFT_N_CPU_MOE", _first_experts),

    _value("cpu.threads", "-t --threads", "THREADS", values.whole_number(-INT32_MAX)),
    _value("cpu.numa", "--numa", "NUMA"),
    _value("batch_threads", "-tb --threads-batch"),
    _value("alias", "--alias -a", "ALIAS"),
    _value("api_key", "--api-key", "API_KEY $LLAMA_API_KEY"),
    _value("connect_code", "--connect-code"),
    _value("mcp_servers", "--mcp-servers-json", "MCP_SERVERS_JSON"),  # may hold their tokens
    # How the server meets the world. `check` replaces all of these with its own.
    *(_value("exposure", f"--{name}", name.upper().replace("-", "_"))
      for name in ("host", "port", "api-prefix", "api-key-file", "ssl-key-file", "ssl-cert-file")),
    _value("exposure", "--log-file", "LOG_FILE $LLAMA_LOG_FILE"),
)
# fmt: on

FLAGS = PROBED + _OTHER
BY_NAME = {name: flag for flag in FLAGS for name in flag.names + flag.off_names}
# In a config file or a preset, a key is a flag without its dashes, or a variable.
NAME_BY_KEY = {name.lstrip("-"): name for name in BY_NAME} | {
    variable: flag.names[0] for flag in FLAGS for variable in flag.variables
}
USUAL_NAMES = {flag.key: flag.names[0] for flag in reversed(FLAGS)}

# Repeats of these add up. Of any other flag the last one counts.
ACCUMULATING = frozenset(
    (
        "placement.overrides",
        "draft.overrides",
        "model.key_overrides",
        "adapters.loras",
        "adapters.control_vectors",
        "draft.kinds",
        "draft.ngram_tokens",
    )
)
SECRETS = frozenset(("api_key", "hub.token", "connect_code", "mcp_servers"))
CACHE_TYPE_KEYS = frozenset(("cache.type_k", "cache.type_v", "draft.type_k", "draft.type_v"))
ROUTER_KEYS = frozenset(("models_dir", "models_preset", "models_max"))
MODEL_SOURCES = frozenset(
    ("model.path", "model.url", "model.repo", "model.repo_file", "docker_repo")
)
# With one of these the server prints an answer and ends, so there is nothing to plan.
QUESTIONS = (
    "--version",
    "--list-devices",
    "--cache-list",
    "-cl",
    "--completion-bash",
    "--license",
    "--usage",
    "--help",
    "-h",
)

# Only for when there is no build to ask which flags take no value.
_SWITCHES = """
    --jinja --metrics --props --slots --verbose -v --log-verbose --log-disable --log-prefix
    --log-timestamps --cont-batching -cb -nocb --warmup --webui --ui --special -sp
    --ignore-eos --check-tensors --cache-prompt --cache-idle-slots --lora-init-without-apply --perf
    --escape -e --spm-infill --reuse-port --prefill-assistant --log-jsonl --cors-credentials
    --ui-mcp-proxy --webui-mcp-proxy -ag --agent -no-ag
    --models-autoload --reasoning-preserve --skip-chat-parsing
"""


def usual_arity(name: str) -> int | None:
    """How many values a flag takes in recent builds, if we know."""
    if flag := BY_NAME.get(name):
        return 0 if flag.read is None else 1
    if name in _SWITCHES.split() or name.startswith("--no-") or is_preset(name):
        return 0
    return 2 if name == "--control-vector-layer-range" else None


def is_preset(name: str) -> bool:
    """Built-in presets set a model, a context and more, and do not say what."""
    return (
        name.startswith("--") and name.endswith(("-default", "-spec")) and name != "--spec-default"
    )
