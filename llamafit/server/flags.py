"""The flags of llama-server that llamafit understands, under all their names."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llamafit.model.types import CACHE_TYPES
from llamafit.request import Override
from llamafit.server import values
from llamafit.units import parse_tokens


class Flag(NamedTuple):
    key: str  # the Request field that it sets, if there is one of this name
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
_all_experts = (Override(values.EXPERT_TENSORS, "CPU"),)
_first_experts = values.first_blocks(values.EXPERT_TENSORS)

# fmt: off
# These shape the tables of the dry run, and are the only ones that it is given.
SHAPING = (
    _value("context", "-c --ctx-size", "CTX_SIZE", parse_tokens),
    _value("slot_context", "--kv-unified-per-slot", "KV_UNIFIED_PER_SLOT", parse_tokens),
    _value("batch", "-b --batch-size", "BATCH", values.batch),
    _value("ubatch", "-ub --ubatch-size", "UBATCH", values.batch),
    _value("slots", "-np --parallel", "N_PARALLEL", values.slots),
    _switch("unified", "-kvu --kv-unified", "KV_UNIFIED KV_SPLIT", "-no-kvu --no-kv-unified"),
    _value("type_k", "-ctk --cache-type-k", "CACHE_TYPE_K", _cache_type),
    _value("type_v", "-ctv --cache-type-v", "CACHE_TYPE_V", _cache_type),
    _value("flash", "-fa --flash-attn", "FLASH_ATTN", values.on_off_auto),
    _switch("swa_full", "--swa-full", "SWA_FULL"),
    _switch("kv_offload", "-kvo --kv-offload", "KV_OFFLOAD", "-nkvo --no-kv-offload"),
    _switch("embeddings", "--embeddings --embedding", "EMBEDDINGS"),
    _switch("embeddings", "--reranking --rerank", "RERANKING"),
    _value("pooling", "--pooling", "POOLING"),
    _switch("backend_sampling", "-bs --backend-sampling", "BACKEND_SAMPLING"),
    _value("key_overrides", "--override-kv", "", values.key_overrides),
    _value("gpu_layers", "-ngl --gpu-layers --n-gpu-layers", "N_GPU_LAYERS", values.layers),
    _value("split", "--tensor-split -ts", "TENSOR_SPLIT", values.numbers),
    _value("split_mode", "-sm --split-mode", "SPLIT_MODE",
           values.one_of("layer", "none", "row", "tensor")),
    _value("main_gpu", "-mg --main-gpu", "MAIN_GPU", values.whole(-1)),
    _value("devices", "--device -dev", "DEVICE", values.devices),
    _value("overrides", "-ot --override-tensor", "OVERRIDE_TENSOR", values.overrides),
    _switch("overrides", "--cpu-moe -cmoe", "CPU_MOE", on=_all_experts),
    _value("overrides", "--n-cpu-moe -ncmoe", "N_CPU_MOE", _first_experts),
    _value("overrides", "--n-cpu-ffn -ncffn", "N_CPU_FFN",
           values.first_blocks(values.DENSE_TENSORS)),
    _value("expert_cache_mib", "--moe-cache-mib", "MOE_CACHE_MIB", values.whole(0)),
    _switch("op_offload", "--op-offload", "", "--no-op-offload"),
    _switch("no_host", "--no-host", "NO_HOST"),
    _switch("repack", "--repack", "REPACK", "--no-repack -nr"),
    _value("speculation", "--spec-type", "SPEC_TYPE", values.words),
    _value("draft_tokens", "--spec-draft-n-max --draft-max --draft --draft-n",
           "SPEC_DRAFT_N_MAX DRAFT_MAX", values.whole(0, 4096)),
)

_OTHER = (
    _value("model", "-m --model", "MODEL"),
    _value("model_url", "-mu --model-url", "MODEL_URL"),
    _value("hf_repo", "-hf -hfr --hf-repo", "HF_REPO"),
    _value("hf_file", "--hf-file -hff", "HF_FILE"),
    _value("hf_token", "--hf-token -hft"),
    _switch("offline", "--offline", "OFFLINE $LLAMA_OFFLINE"),
    _value("docker_repo", "-dr --docker-repo", "DOCKER_REPO"),
    _value("router", "--models-dir", "MODELS_DIR"),
    _value("router", "--models-preset", "MODELS_PRESET"),
    _value("rpc", "--rpc", "RPC"),
    _value("fit", "--fit -fit", "FIT"),
    _value("margins_mib", "--fit-target -fitt", "FIT_TARGET", values.numbers),
    _value("least_context", "--fit-ctx -fitc", "FIT_CTX", parse_tokens),
    _value("checkpoints", "--ctx-checkpoints -ctxcp --swa-checkpoints",
           "CTX_CHECKPOINTS SWA_CHECKPOINTS", values.whole(0)),
    _value("cache_ram_mib", "--cache-ram -cram", "CACHE_RAM", values.mebibytes),
    _switch("mmap", "--mmap", "MMAP", "--no-mmap"),
    _switch("mlock", "--mlock", "MLOCK"),
    _switch("direct_io", "--direct-io -dio", "DIO", "--no-direct-io -ndio"),
    _value("load_mode", "--load-mode -lm", "LOAD_MODE", _load_mode),

    _value("projector", "--mmproj -mm", "MMPROJ"),
    _value("projector_url", "--mmproj-url -mmu", "MMPROJ_URL"),
    _switch("projector_auto", "--mmproj-auto", "MMPROJ_AUTO", "--no-mmproj --no-mmproj-auto"),
    _switch("projector_offload", "--mmproj-offload", "MMPROJ_OFFLOAD", "--no-mmproj-offload"),
    _value("projector_device", "--mmproj-device -mmdev", "$MTMD_BACKEND_DEVICE"),
    _value("image_tokens", "--image-max-tokens", "IMAGE_MAX_TOKENS", values.whole(-1)),
    _value("adapters", "--lora", "", values.paths),
    _value("adapters", "--lora-scaled", "", values.scaled_paths),
    _value("control_vectors", "--control-vector", "", values.paths),
    _value("control_vectors", "--control-vector-scaled", "", values.scaled_paths),

    _value("draft", "-md --model-draft --spec-draft-model", "MODEL_DRAFT SPEC_DRAFT_MODEL"),
    _value("draft_repo", "-hfd -hfrd --hf-repo-draft --spec-draft-hf",
           "HFD_REPO SPEC_DRAFT_HF_REPO"),
    _value("draft_context", "-cd --ctx-size-draft --spec-draft-ctx-size",
           "CTX_SIZE_DRAFT SPEC_DRAFT_CTX_SIZE", parse_tokens),
    _value("draft_gpu_layers", "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl",
           "N_GPU_LAYERS_DRAFT", values.layers),
    _value("draft_devices", "--device-draft -devd --spec-draft-device", "", values.devices),
    _value("draft_type_k", "-ctkd --cache-type-k-draft --spec-draft-type-k",
           "CACHE_TYPE_K_DRAFT SPEC_DRAFT_CACHE_TYPE_K", _cache_type),
    _value("draft_type_v", "-ctvd --cache-type-v-draft --spec-draft-type-v",
           "CACHE_TYPE_V_DRAFT SPEC_DRAFT_CACHE_TYPE_V", _cache_type),
    _value("draft_overrides", "-otd --override-tensor-draft --spec-draft-override-tensor", "",
           values.overrides),
    _switch("draft_overrides", "-cmoed --cpu-moe-draft --spec-draft-cpu-moe",
            "CPU_MOE_DRAFT SPEC_DRAFT_CPU_MOE", on=_all_experts),
    _value("draft_overrides", "-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe",
           "N_CPU_MOE_DRAFT SPEC_DRAFT_N_CPU_MOE", _first_experts),

    _value("alias", "--alias -a", "ALIAS"),
    _value("api_key", "--api-key", "API_KEY $LLAMA_API_KEY"),
    # How the server meets the world. `check` replaces all of these with its own.
    *(_value("exposure", f"--{name}", name.upper().replace("-", "_"))
      for name in ("host", "port", "api-prefix", "api-key-file", "ssl-key-file", "ssl-cert-file")),
    _value("exposure", "--log-file", "LOG_FILE $LLAMA_LOG_FILE"),
)
# fmt: on

FLAGS = SHAPING + _OTHER
BY_NAME = {name: flag for flag in FLAGS for name in flag.names + flag.off_names}
USUAL_NAMES = {flag.key: flag.names[0] for flag in reversed(FLAGS)}

# Repeats of these add up. Of any other flag the last one counts.
ACCUMULATING = frozenset(
    ("overrides", "draft_overrides", "key_overrides", "adapters", "control_vectors", "speculation")
)
SECRETS = frozenset(("api_key", "hf_token"))
MODEL_SOURCES = frozenset(("model", "model_url", "hf_repo", "hf_file", "docker_repo"))
# With one of these the server prints an answer and ends, so there is nothing to plan.
QUESTIONS = (
    "--version",
    "--list-devices",
    "--cache-list",
    "-cl",
    "--completion-bash",
    "--license",
    "--usage",
)

# Only for when there is no build to ask which flags take no value.
_SWITCHES = """
    --jinja --metrics --props --slots --verbose -v --log-verbose --log-disable --log-prefix
    --log-timestamps --cont-batching -cb -nocb --context-shift --warmup --webui --ui --special -sp
    --ignore-eos --check-tensors --cache-prompt --cache-idle-slots --lora-init-without-apply --perf
    --escape -e --spm-infill --reuse-port --prefill-assistant
"""


def usual_arity(name: str) -> int | None:
    """How many values a flag takes in recent builds, if we know."""
    if flag := BY_NAME.get(name):
        return int(flag.read is not None)
    if name in _SWITCHES.split() or name.startswith("--no-") or is_preset(name):
        return 0
    return 2 if name == "--control-vector-layer-range" else None


def is_preset(name: str) -> bool:
    """Built-in presets set a model, a context and more, and do not say what."""
    return (
        name.startswith("--") and name.endswith(("-default", "-spec")) and name != "--spec-default"
    )
