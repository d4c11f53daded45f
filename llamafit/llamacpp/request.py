"""What the user asked of llama-server. None means that the choice is llamafit's.

A setting is named by its group and its field, as in `cache.context`. `server/flags.py` has the
flag of each.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Override(NamedTuple):
    """One rule of `-ot`: tensors whose name matches go to a buffer, `CPU` or a device."""

    pattern: str
    buffer: str


class ModelRequest(NamedTuple):
    path: str | None = None
    url: str | None = None
    repo: str | None = None
    repo_file: str | None = None
    key_overrides: tuple[tuple[str, object], ...] = ()


class HubRequest(NamedTuple):
    token: str | None = None
    offline: bool = False


class CacheRequest(NamedTuple):
    """The KV cache, and the slots that use it."""

    context: int | None = None
    least_context: int | None = None
    slot_context: int | None = None
    slots: int | None = None
    shared: bool | None = None  # one cache for all slots, which llama.cpp calls unified
    type_k: str | None = None
    type_v: str | None = None
    flash: bool | None = None
    swa_full: bool = False
    offload: bool = True
    shift: bool | None = None  # --context-shift
    reuse_tokens: int = 0  # --cache-reuse
    stretches_positions: bool = False  # RoPE scaling, which lifts the limit of the trained context


class BatchRequest(NamedTuple):
    size: int | None = None
    ubatch: int | None = None


class Outputs(NamedTuple):
    """What the server computes from the last layer."""

    embeddings: bool = False
    pooling: str | None = None
    backend_sampling: bool = False


class HostCacheRequest(NamedTuple):
    checkpoints: int | None = None
    cache_ram_mib: int | None = None


class PlacementRequest(NamedTuple):
    gpu_layers: int | None = None
    split: tuple[float, ...] | None = None
    split_mode: str = "layer"
    main_gpu: int = 0
    devices: tuple[str, ...] | None = None
    rpc: str | None = None
    overrides: tuple[Override, ...] = ()
    margins_mib: tuple[float, ...] | None = None
    gpu_only: bool = False  # llamafit's own --gpu-only, a pin like the others


class HostWeights(NamedTuple):
    """How the weights that stay in RAM are loaded and used."""

    load_mode: str | None = None
    lazy_mode: str | None = None  # which per-layer embedding tables are read from disk
    mmap: bool | None = None
    mlock: bool = False
    direct_io: bool = False
    repack: bool | None = None
    no_host: bool = False  # do without a GPU's pinned buffer
    op_offload: bool = True  # the first GPU works on copies of them for long prompts
    expert_cache_mib: int = 0

    @property
    def locked(self) -> bool:
        return self.mlock or "mlock" in (self.load_mode or "")


class CpuRequest(NamedTuple):
    threads: int | None = None
    numa: str | None = None


class ProjectorRequest(NamedTuple):
    path: str | None = None
    url: str | None = None
    automatic: bool = True  # -hf brings the repository's own
    offload: bool | None = None
    device: str | None = None
    image_tokens: int | None = None
    batch_tokens: int | None = None  # of the images that are encoded together


class AdapterRequest(NamedTuple):
    loras: tuple[str, ...] = ()
    control_vectors: tuple[str, ...] = ()


class DraftRequest(NamedTuple):
    path: str | None = None
    repo: str | None = None
    kinds: tuple[str, ...] = ()  # the values of --spec-type
    ngram_tokens: tuple[tuple[str, int], ...] = ()  # how many each n-gram kind drafts
    tokens: int | None = None
    context: int | None = None
    gpu_layers: int | None = None
    devices: tuple[str, ...] | None = None
    overrides: tuple[Override, ...] = ()
    type_k: str | None = None
    type_v: str | None = None
    ubatch: int | None = None
    backend_sampling: bool = True

    @property
    def has_file(self) -> bool:
        return bool(self.path or self.repo)

    @property
    def is_on(self) -> bool:
        return self.has_file or bool(set(self.kinds) - {"none"})


class Request(NamedTuple):
    model: ModelRequest = ModelRequest()
    hub: HubRequest = HubRequest()
    cache: CacheRequest = CacheRequest()
    batch: BatchRequest = BatchRequest()
    outputs: Outputs = Outputs()
    host_caches: HostCacheRequest = HostCacheRequest()
    placement: PlacementRequest = PlacementRequest()
    host_weights: HostWeights = HostWeights()
    cpu: CpuRequest = CpuRequest()
    projector: ProjectorRequest = ProjectorRequest()
    adapters: AdapterRequest = AdapterRequest()
    draft: DraftRequest = DraftRequest()

    def get(self, setting: str) -> Any:
        group, field = setting.split(".")
        return getattr(getattr(self, group), field)

    def is_given(self, setting: str) -> bool:
        return bool(self.get(setting) != Request().get(setting))

    def changed(self, changes: Mapping[str, Any]) -> "Request":
        """A copy with these settings. None puts one back to its default."""
        groups: dict[str, Any] = self._asdict()
        for setting, value in changes.items():
            group, field = setting.split(".")
            if value is None:
                value = Request().get(setting)
            groups[group] = groups[group]._replace(**{field: value})
        return Request(**groups)
