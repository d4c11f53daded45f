"""What a build of llama-server accepts, and how it behaves where builds differ."""

from collections.abc import Mapping
from dataclasses import dataclass, field


def flag_named_like(variable: str) -> str:
    return "--" + variable.removeprefix("LLAMA_ARG_").lower().replace("_", "-")


@dataclass(frozen=True, eq=False)
class Capabilities:
    """A build's flags and behaviour.

    The defaults describe no real build. They are for a field that a stored file lacks, and are the
    behaviour that needs more memory. To plan without a server, use `newest_build()`."""

    # Flags
    arities: Mapping[str, int] = field(default_factory=dict)  # values taken by each listed flag
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # values that it lists
    variables: frozenset[str] | None = None  # the environment variables that it reads
    # The flag of each variable that is not named after it, such as LLAMA_ARG_THINK.
    flags_of_variables: Mapping[str, str] = field(default_factory=dict)
    cache_types: tuple[str, ...] = ()  # what its help lists for -ctk, including a fork's own types
    can_probe: bool = True
    reads_config_file: bool = False
    counts_output_layer_first: bool = True  # in -ngl; older builds count it last
    one_slot_needs_kvu: bool = False  # or else -np 1 means four slots
    cpu_moe_moves_merged_experts: bool = False  # --cpu-moe also matches ffn_gate_up_exps
    projector_follows_device_flag: bool = False
    no_mmproj_drops_named_projector: bool = False  # or else only the one that -hf would bring

    # The server's defaults
    default_port: int = 8080
    default_slots: int = 4
    default_batch: int = 2048
    default_ubatch: int = 512
    default_checkpoints: int = 32
    default_cache_ram_mib: int = 8192
    default_draft_tokens: int = 16
    shifts_context_by_default: bool = False

    # Devices
    verbose_log_opens_cards: bool = True  # all that it can see, whatever --device says

    # Weights
    skips_unused_nextn: bool = False  # loads NextN blocks only when they draft
    copies_weights_for_igpu: bool = False  # does not map the file when an iGPU is in use
    maps_exact_ranges: bool = False  # or else Metal gets the file from its first tensor to its last
    # The types that its GPUs cannot multiply. None unless a probe contradicts `Backend`'s.
    types_without_kernel: tuple[str, ...] | None = None

    # The KV cache and the compute buffer
    latent_cache_has_v: bool = False  # MLA allocates a V cache that it never reads
    hybrid_slots_get_whole_context: bool = False
    mixes_cache_types: bool = False  # CUDA's flash attention takes K and V of different types
    has_f16_mask: bool = False  # or else the mask is made as f32 and converted
    reserves_only_sampled_logits: bool = False  # or else those of a whole micro-batch
    reserves_f16_cache_copy: bool = False  # or else the copy grows in the scratch pool
    vulkan_copies_cache: bool = True  # its flash attention may work on a copy of K and V
    drops_outgrown_scratch: bool = False  # when an allocation fails
    rotates_quantized_cache: bool = True  # so a shift takes two f32 copies of K, and not one
    pooling_skips_logits: bool = False  # or else pooled embeddings compute them for every token
    splits_rerank_input: bool = False  # a reranker with a cache takes more than a micro-batch
    # The compute capabilities that it has CUDA kernels for. None until a probe reports them.
    cuda_architectures: tuple[tuple[int, int], ...] | None = None
    forces_cublas: bool = False  # was compiled never to use the integer kernels

    # Images
    caps_image_tokens: bool = False  # to -ub where the model needs that, or else it aborts
    has_larger_gemma_images: bool = True  # of 1,120 tokens for Gemma 4

    # -sm tensor
    tensor_split_takes_quantized_cache: bool = False
    cuts_shared_experts: bool = False  # or else every card has a copy

    # Drafts
    has_draft_context_per_slot: bool = False
    keeps_draft_undo_state_in_ram: bool = False  # or else on the device
    checkpoints_omit_draft_cache: bool = False
    has_mtp_beyond_qwen35: bool = False  # for every architecture in `MTP_ARCHITECTURES`
    drafts_take_images: bool = False  # with MTP, build 9222 dies at the first image
    drafts_keep_logprobs: bool = False  # or else a reply's tokens get a logprob of 0, but the first

    # The caches in RAM
    has_strict_prompt_cache: bool = False  # evicts before it saves, so --cache-ram is a true limit
    has_window_sized_checkpoints: bool = False  # or else as large as the window's whole cache

    metrics_let_it_sleep: bool = False  # or else /metrics wakes it, and restarts its idle time

    # The router
    router_shortens_tags: bool = False  # lists the section [a/b:UD-q4_0] as a/b:Q4_0
    router_loads_drafts: bool = True  # drafts in a model's subfolder
    router_takes_aliases: bool = True  # a request may name a model by its section's `alias`
    router_opens_cards: bool = False  # the router then has a driver context of its own
    router_reloads: bool = False  # GET /models?reload=1 reads its folder again
    router_survives_failed_load: bool = False  # or else the model may stay `loading` for ever
    fit_counts_addons: bool = False  # --fit counts the projector and the draft
    fit_multiplies_context: bool = False  # with no -c, each slot's own cache has the trained length

    def has(self, flag: str) -> bool:
        return flag in self.arities

    def accepts(self, flag: str, value: str) -> bool:
        """True if the help lists this value for the flag."""
        return value in self.choices.get(flag, ())

    def flag_of_variable(self, variable: str) -> str:
        return self.flags_of_variables.get(variable) or flag_named_like(variable)

    @property
    def joins_input_batches(self) -> bool:
        """Whether one batch takes tokens and embeddings. The builds with the f16 mask do."""
        return self.has_f16_mask

    @property
    def flash_is_switch(self) -> bool:
        """Whether -fa takes no value, and is off unless given."""
        return self.arities.get("--flash-attn") == 0
