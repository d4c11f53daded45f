"""The table of llama-server's settings that llamafit understands. Other flags are passed on.

`Settings.ctx_size` is a row of the table, and `settings.ctx_size` is the value that the user gave.
`setting.py` describes the columns.
"""

from collections.abc import Mapping
from typing import Any

from llamafit.llamacpp import values
from llamafit.llamacpp.cache_types import CACHE_TYPES
from llamafit.llamacpp.setting import Setting
from llamafit.llamacpp.values import Override
from llamafit.text import SECRET
from llamafit.units import INT32_MAX

AnySetting = Setting[Any]
Changes = Mapping[AnySetting, Any]  # None puts a setting back to its default
FilePaths = Mapping[AnySetting, str]  # for -m, --mmproj and -md

Switch = Setting[bool]
OptionalSwitch = Setting[bool | None]
Number = Setting[int]
OptionalNumber = Setting[int | None]
Text = Setting[str | None]
Words = Setting[tuple[str, ...]]
Devices = Setting[tuple[str, ...] | None]
PerDevice = Setting[tuple[float, ...] | None]
Overrides = Setting[tuple[Override, ...]]
NgramTokens = Setting[tuple[tuple[str, int], ...]]  # how many each n-gram type drafts

_cache_type = values.one_of(*CACHE_TYPES)
_all_experts = (Override(values.EXPERT_TENSORS, "CPU"),)
_first_experts = values.first_blocks(values.EXPERT_TENSORS)


class Settings:
    """What the user asked of llama-server, by flag, variable or config file.

    Variables are read in the order of the rows."""

    # fmt: off
    # First, since other flags name its devices.
    rpc = Text("--rpc", "RPC", values.endpoints, probed=True)

    # The context and the KV cache
    ctx_size = OptionalNumber("-c --ctx-size", "CTX_SIZE", values.tokens, probed=True)
    kv_unified_per_slot = OptionalNumber("--kv-unified-per-slot", "KV_UNIFIED_PER_SLOT",
        values.optional_tokens, probed=True, since=11669)
    batch_size = OptionalNumber("-b --batch-size", "BATCH", values.batch, probed=True)
    ubatch_size = OptionalNumber("-ub --ubatch-size", "UBATCH", values.ubatch, probed=True)
    parallel = OptionalNumber("-np --parallel", "N_PARALLEL", values.slots, probed=True)
    kv_unified = OptionalSwitch("-kvu --kv-unified", "KV_UNIFIED KV_SPLIT",
        off="-no-kvu --no-kv-unified", probed=True)
    cache_type_k = Text("-ctk --cache-type-k", "CACHE_TYPE_K", _cache_type, probed=True)
    cache_type_v = Text("-ctv --cache-type-v", "CACHE_TYPE_V", _cache_type, probed=True)
    flash_attn = OptionalSwitch("-fa --flash-attn", "FLASH_ATTN", values.on_off_auto, probed=True)
    swa_full = Switch("--swa-full", "SWA_FULL", default=False, probed=True)
    kv_offload = Switch("-kvo --kv-offload", "KV_OFFLOAD",
        off="-nkvo --no-kv-offload", default=True, probed=True)

    # What is computed from the last layer
    embeddings = Switch("--embeddings --embedding", "EMBEDDINGS",
        default=False, probed=True, main_only=True)
    reranking = Switch("--reranking --rerank", "RERANKING", default=False, probed=True)
    pooling = Text("--pooling", "POOLING", str, probed=True, main_only=True)
    backend_sampling = Switch("-bs --backend-sampling", "BACKEND_SAMPLING",
        default=False, probed=True, main_only=True, since=7880)

    override_kv = Setting[tuple[tuple[str, object], ...]]("--override-kv", "",
        values.key_overrides, repeats=True, probed=True)

    # Where the weights go
    gpu_layers = OptionalNumber("-ngl --gpu-layers --n-gpu-layers", "N_GPU_LAYERS",
        values.layers, probed=True)
    tensor_split = PerDevice("--tensor-split -ts", "TENSOR_SPLIT", values.numbers, probed=True)
    split_mode = Setting[str]("-sm --split-mode", "SPLIT_MODE",
        values.one_of("layer", "none", "row", "tensor"), default="layer", probed=True)
    main_gpu = Number("-mg --main-gpu", "MAIN_GPU", values.integer, default=0, probed=True)
    devices = Devices("--device -dev", "DEVICE", values.devices, probed=True)
    override_tensor = Overrides("-ot --override-tensor", "OVERRIDE_TENSOR",
        values.overrides, repeats=True, probed=True)
    cpu_moe = Overrides("--cpu-moe -cmoe", "CPU_MOE", on=_all_experts, adds_to=override_tensor)
    n_cpu_moe = Overrides("--n-cpu-moe -ncmoe", "N_CPU_MOE",
        _first_experts, adds_to=override_tensor)
    n_cpu_ffn = Overrides("--n-cpu-ffn -ncffn", "N_CPU_FFN",
        values.first_blocks(values.DENSE_TENSORS), adds_to=override_tensor, since=11669)
    gpu_only = Switch("", default=False)  # llamafit's own --gpu-only: no weights in RAM

    # How the weights in RAM are used
    moe_cache_mib = Number("--moe-cache-mib", "MOE_CACHE_MIB",
        values.whole_number(0), default=0, probed=True, main_only=True, since=11669)
    moe_cache_cpu_share = Setting[float]("--moe-cache-cpu-share", "MOE_CACHE_CPU_SHARE",
        values.share, default=0.0, probed=True, main_only=True, since=12191)
    lazy_mode = Text("--lazy-mode -lzm", "LAZY_MODE",
        values.one_of("auto", "on", "off"), probed=True, since=11669)
    op_offload = Switch("--op-offload", off="--no-op-offload", default=True, probed=True)
    no_host = Switch("--no-host", "NO_HOST", default=False, probed=True, since=7423)
    repack = OptionalSwitch("--repack", "REPACK", off="--no-repack -nr", probed=True)

    # Speculative decoding
    spec_type = Words("--spec-type", "SPEC_TYPE",
        values.words, repeats=True, probed=True, since=7880)
    spec_default = Words("--spec-default", on=("ngram-mod",), adds_to=spec_type, since=9222)
    ngram_tokens = NgramTokens("--spec-ngram-mod-n-max", "",
        values.drafted_by("ngram-mod"), repeats=True, probed=True, since=9222)
    ngram_size_m = NgramTokens("--spec-ngram-size-m", "",
        values.drafted_by("ngram-simple", "ngram-map-k", "ngram-map-k4v"),
        adds_to=ngram_tokens, since=7880)
    ngram_simple_size_m = NgramTokens("--spec-ngram-simple-size-m", "",
        values.drafted_by("ngram-simple"), adds_to=ngram_tokens, since=9222)
    ngram_map_k_size_m = NgramTokens("--spec-ngram-map-k-size-m", "",
        values.drafted_by("ngram-map-k"), adds_to=ngram_tokens, since=9222)
    ngram_map_k4v_size_m = NgramTokens("--spec-ngram-map-k4v-size-m", "",
        values.drafted_by("ngram-map-k4v"), adds_to=ngram_tokens, since=9222)
    draft_max = OptionalNumber("--spec-draft-n-max --draft-max --draft --draft-n",
        "SPEC_DRAFT_N_MAX DRAFT_MAX", values.whole_number(0, 4096), probed=True)

    # The model
    model = Text("-m --model", "MODEL", str)
    shards = Words("--shard --ple", "SHARD", values.paths, repeats=True, probed=True, since=12233)
    model_url = Text("-mu --model-url", "MODEL_URL", str)
    hf_repo = Text("-hf -hfr --hf-repo", "HF_REPO", str)
    hf_file = Text("--hf-file -hff", "HF_FILE", str)
    hf_token = Text("--hf-token -hft", "", str, secret=True)
    offline = Switch("--offline", "OFFLINE $LLAMA_OFFLINE", default=False)
    docker_repo = Text("-dr --docker-repo", "DOCKER_REPO", str, since=7423)

    # The router
    models_dir = Text("--models-dir", "MODELS_DIR", str, since=7423)
    models_preset = Text("--models-preset", "MODELS_PRESET", str, since=7423)
    models_max = OptionalNumber("--models-max", "MODELS_MAX", values.count, since=7423)
    models_memory_margin = Number("--models-memory-margin", "MODELS_MEMORY_MARGIN",
        values.count, default=0, since=11930)  # MiB

    # Limits of the plan, and the caches in RAM
    fit = Text("--fit -fit", "FIT", str, since=7423)
    fit_target = PerDevice("--fit-target -fitt", "FIT_TARGET", values.margins, since=7423)  # MiB
    context_shift = OptionalSwitch("--context-shift", "CONTEXT_SHIFT", off="--no-context-shift")
    rope_scale = Text("--rope-scale", "ROPE_SCALE", str)
    rope_freq_scale = Text("--rope-freq-scale", "ROPE_FREQ_SCALE", str)
    cache_reuse = Number("--cache-reuse", "CACHE_REUSE", values.count, default=0)
    fit_ctx = OptionalNumber("--fit-ctx -fitc", "FIT_CTX", values.minimum_tokens, since=7423)
    ctx_checkpoints = OptionalNumber("--ctx-checkpoints -ctxcp --swa-checkpoints",
        "CTX_CHECKPOINTS SWA_CHECKPOINTS", values.count)
    checkpoint_min_step = OptionalNumber("--checkpoint-min-step -cms",
        "CHECKPOINT_MIN_SPACING_NT", values.count, since=9450)
    checkpoint_every = OptionalNumber("--checkpoint-every-n-tokens -cpent",
        "CHECKPOINT_EVERY_NT", values.integer, since=8646)
    slot_save_path = Text("--slot-save-path", "", str)
    cache_idle_slots = OptionalSwitch("--cache-idle-slots", "CACHE_IDLE_SLOTS",
        off="--no-cache-idle-slots", since=9100)
    cache_ram = OptionalNumber("--cache-ram -cram", "CACHE_RAM", values.mebibytes, since=7423)

    # How the weights are loaded
    mmap = OptionalSwitch("--mmap", "MMAP", off="--no-mmap")
    mlock = Switch("--mlock", "MLOCK", default=False)
    direct_io = Switch("--direct-io -dio", "DIO",
        off="--no-direct-io -ndio", default=False, since=7880)
    load_mode = Text("--load-mode -lm", "LOAD_MODE",
        values.one_of("auto", "none", "mmap", "mlock", "mmap+mlock", "dio"), since=11669)

    # The multimodal projector
    mmproj = Text("--mmproj -mm", "MMPROJ", str)
    mmproj_url = Text("--mmproj-url -mmu", "MMPROJ_URL", str)
    mmproj_auto = Switch("--mmproj-auto", "MMPROJ_AUTO",
        off="--no-mmproj --no-mmproj-auto", default=True)
    mmproj_offload = OptionalSwitch("--mmproj-offload", "MMPROJ_OFFLOAD",
        off="--no-mmproj-offload", probed=True)
    mmproj_device = Text("--mmproj-device -mmdev", "$MTMD_BACKEND_DEVICE",
        str, probed=True, since=11669)
    image_min_tokens = OptionalNumber("--image-min-tokens", "IMAGE_MIN_TOKENS",
        values.integer, probed=True, since=7423)
    image_max_tokens = OptionalNumber("--image-max-tokens", "IMAGE_MAX_TOKENS",
        values.integer, probed=True, since=7423)
    mtmd_batch_max_tokens = OptionalNumber("--mtmd-batch-max-tokens", "MTMD_BATCH_MAX_TOKENS",
        values.count, since=11669)

    # Adapters
    lora = Words("--lora", "", values.paths, repeats=True)
    lora_scaled = Words("--lora-scaled", "", values.scaled_paths, adds_to=lora)
    control_vector = Words("--control-vector", "", values.paths, repeats=True)
    control_vector_scaled = Words("--control-vector-scaled", "",
        values.scaled_paths, adds_to=control_vector)

    # The draft model
    model_draft = Text("-md --model-draft --spec-draft-model", "MODEL_DRAFT SPEC_DRAFT_MODEL", str)
    hf_repo_draft = Text("-hfd -hfrd --hf-repo-draft --spec-draft-hf",
        "HFD_REPO SPEC_DRAFT_HF_REPO", str)
    ctx_size_draft = OptionalNumber("-cd --ctx-size-draft --spec-draft-ctx-size",
        "CTX_SIZE_DRAFT SPEC_DRAFT_CTX_SIZE", values.tokens, probed=True)
    gpu_layers_draft = OptionalNumber(
        "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl",
        "N_GPU_LAYERS_DRAFT", values.layers, probed=True)
    ubatch_size_draft = OptionalNumber("--spec-draft-n-ubatch", "SPEC_DRAFT_N_UBATCH",
        values.whole_number(0), probed=True, since=11669)
    backend_sampling_draft = Switch("--spec-draft-backend-sampling", "SPEC_DRAFT_BACKEND_SAMPLING",
        off="--no-spec-draft-backend-sampling", default=True, probed=True, since=11669)
    devices_draft = Devices("--device-draft -devd --spec-draft-device", "",
        values.devices, probed=True)
    cache_type_k_draft = Text("-ctkd --cache-type-k-draft --spec-draft-type-k",
        "CACHE_TYPE_K_DRAFT SPEC_DRAFT_CACHE_TYPE_K", _cache_type, probed=True)
    cache_type_v_draft = Text("-ctvd --cache-type-v-draft --spec-draft-type-v",
        "CACHE_TYPE_V_DRAFT SPEC_DRAFT_CACHE_TYPE_V", _cache_type, probed=True)
    override_tensor_draft = Overrides("-otd --override-tensor-draft --spec-draft-override-tensor",
        "", values.overrides, repeats=True, probed=True)
    cpu_moe_draft = Overrides("-cmoed --cpu-moe-draft --spec-draft-cpu-moe",
        "CPU_MOE_DRAFT SPEC_DRAFT_CPU_MOE", on=_all_experts, adds_to=override_tensor_draft)
    n_cpu_moe_draft = Overrides(
        "-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe",
        "N_CPU_MOE_DRAFT SPEC_DRAFT_N_CPU_MOE", _first_experts, adds_to=override_tensor_draft)

    # The CPU
    threads = OptionalNumber("-t --threads", "THREADS", values.integer)
    numa = Text("--numa", "NUMA", str)
    threads_batch = OptionalNumber("-tb --threads-batch", "", values.integer)

    # The log
    verbosity = OptionalNumber("-lv --verbosity --log-verbosity",
        "LOG_VERBOSITY $LLAMA_LOG_VERBOSITY", values.integer)
    verbose = OptionalNumber("-v --verbose --log-verbose", on=INT32_MAX, adds_to=verbosity)

    # An idle server frees its model after this time
    sleep_idle_seconds = Number("--sleep-idle-seconds", "", values.integer, default=-1, since=7880)

    # How clients reach the server
    alias = Text("--alias -a", "ALIAS", str)
    api_key = Text("--api-key", "API_KEY $LLAMA_API_KEY", str, secret=True)
    connect_code = Text("--connect-code", "", str, secret=True, since=12110)
    # Its JSON holds the tokens of the MCP servers.
    mcp_servers_json = Text("--mcp-servers-json", "MCP_SERVERS_JSON", str, secret=True, since=11669)
    host = Text("--host", "HOST", str, exposes=True)
    port = Text("--port", "PORT", str, exposes=True)
    api_prefix = Text("--api-prefix", "API_PREFIX", str, exposes=True)
    api_key_file = Text("--api-key-file", "API_KEY_FILE", str, exposes=True)
    ssl_key_file = Text("--ssl-key-file", "SSL_KEY_FILE", str, exposes=True)
    ssl_cert_file = Text("--ssl-cert-file", "SSL_CERT_FILE", str, exposes=True)
    log_file = Text("--log-file", "LOG_FILE $LLAMA_LOG_FILE", str, exposes=True)
    # fmt: on

    def __init__(self) -> None:
        vars(self).update(_DEFAULTS)

    def changed(self, changes: Changes) -> "Settings":
        """A copy with these values. A short form, such as --cpu-moe, adds to its setting."""
        copy = Settings()
        vars(copy).update(vars(self))
        for setting, value in changes.items():
            if setting.target is not setting and setting.repeats:
                value = copy.get(setting.target) + value
            vars(copy)[setting.target.name] = setting.default if value is None else value
        return copy

    def get(self, setting: AnySetting) -> Any:
        return vars(self)[setting.name]

    def is_given(self, setting: AnySetting) -> bool:
        return bool(self.get(setting) != setting.default)

    @property
    def has_rope_scaling(self) -> bool:
        """It lifts the limit of the trained context."""
        return self.rope_scale is not None or self.rope_freq_scale is not None

    @property
    def checkpoint_step(self) -> int | None:
        """The spacing of checkpoints, by either build's flag. None if the user set no spacing."""
        return max(self.checkpoint_min_step or 0, self.checkpoint_every or 0) or None

    @property
    def locks_weights(self) -> bool:
        return self.mlock or "mlock" in (self.load_mode or "")

    @property
    def has_draft_file(self) -> bool:
        return bool(self.model_draft or self.hf_repo_draft)

    @property
    def drafts(self) -> bool:
        """Whether any speculative decoding is on."""
        return self.has_draft_file or bool(set(self.spec_type) - {"none"})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and vars(self) == vars(other)

    def __repr__(self) -> str:
        given = {s.name: SECRET if s.secret else self.get(s) for s in SETTINGS if self.is_given(s)}
        return f"Settings({given})"


SETTINGS: list[AnySetting] = [row for row in vars(Settings).values() if isinstance(row, Setting)]
_DEFAULTS = {row.name: row.default for row in SETTINGS}

BY_FLAG = {flag: row for row in SETTINGS for flag in row.flags + row.off_flags}
# In a config file or a preset, a key is a flag without its dashes, or a variable.
FLAG_BY_INI_KEY = {flag.lstrip("-"): flag for flag in BY_FLAG} | {
    variable: row.flags[0] for row in SETTINGS for variable in row.variables
}

MAIN_ONLY = frozenset(row for row in SETTINGS if row.main_only)
SECRETS = frozenset(row for row in SETTINGS if row.secret)
EXPOSING = frozenset(row for row in SETTINGS if row.exposes)
MTP_SETTINGS = frozenset[AnySetting](
    (Settings.spec_type, Settings.draft_max, Settings.ubatch_size_draft)
)
ROUTER_SETTINGS = frozenset[AnySetting](
    (
        Settings.models_dir,
        Settings.models_preset,
        Settings.models_max,
        Settings.models_memory_margin,
    )
)
MODEL_SOURCES = frozenset[AnySetting](
    (Settings.model, Settings.model_url, Settings.hf_repo, Settings.hf_file, Settings.docker_repo)
)
