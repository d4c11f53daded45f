"""What the user asked for. None means that the choice is llamafit's."""

from dataclasses import dataclass
from typing import NamedTuple

from llamafit.units import Size


class Override(NamedTuple):
    """One rule of `-ot`: tensors whose name matches go to a buffer, `CPU` or a device."""

    pattern: str
    buffer: str


@dataclass(frozen=True)
class Request:
    """llama-server's settings that move memory. `server/flags.py` has the flag of each."""

    model: str | None = None
    model_url: str | None = None
    hf_repo: str | None = None
    hf_file: str | None = None
    hf_token: str | None = None
    offline: bool = False
    key_overrides: tuple[tuple[str, object], ...] = ()

    context: int | None = None
    least_context: int | None = None
    slot_context: int | None = None
    batch: int = 2048
    ubatch: int | None = None
    slots: int | None = None
    unified: bool | None = None
    type_k: str | None = None
    type_v: str | None = None
    flash: bool | None = None
    swa_full: bool = False
    kv_offload: bool = True
    embeddings: bool = False
    pooling: str | None = None
    backend_sampling: bool = False
    checkpoints: int | None = None
    cache_ram_mib: int | None = None

    gpu_layers: int | None = None
    split: tuple[float, ...] | None = None
    split_mode: str = "layer"
    main_gpu: int = 0
    devices: tuple[str, ...] | None = None
    rpc: str | None = None
    overrides: tuple[Override, ...] = ()
    margins_mib: tuple[float, ...] | None = None
    expert_cache_mib: int = 0
    op_offload: bool = True
    no_host: bool = False
    repack: bool | None = None
    mmap: bool | None = None
    mlock: bool = False
    direct_io: bool = False
    load_mode: str | None = None

    projector: str | None = None
    projector_url: str | None = None
    projector_auto: bool = True
    projector_offload: bool | None = None
    projector_device: str | None = None
    image_tokens: int | None = None
    adapters: tuple[str, ...] = ()
    control_vectors: tuple[str, ...] = ()

    draft: str | None = None
    draft_repo: str | None = None
    draft_context: int | None = None
    draft_gpu_layers: int | None = None
    draft_devices: tuple[str, ...] | None = None
    draft_overrides: tuple[Override, ...] = ()
    draft_type_k: str = "f16"
    draft_type_v: str = "f16"
    draft_tokens: int | None = None
    speculation: tuple[str, ...] = ()

    gpu_only: bool = False  # llamafit's own --gpu-only, a pin like the others

    @property
    def mtp(self) -> bool:
        """Whether the model's own NextN layers draft tokens."""
        return "draft-mtp" in self.speculation and not (self.draft or self.draft_repo)

    @property
    def speculative(self) -> bool:
        return bool(self.draft or self.draft_repo or set(self.speculation) - {"none"})


class PretendDevice(NamedTuple):
    backend: str
    size_bytes: int


@dataclass(frozen=True)
class Options:
    """llamafit's own options. `cli/options.py` describes each."""

    server: str | None = None
    vram: tuple[Size, ...] = ()
    ram: Size | None = None
    margin: Size | None = None
    gpu: tuple[PretendDevice, ...] = ()
    unified: PretendDevice | None = None
    gpu_only: bool = False
    no_probe: bool = False
    force: bool = False
    dry_run: bool = False
    json: bool = False
    quiet: bool = False

    @property
    def pretend(self) -> bool:
        return bool(self.gpu or self.unified)
