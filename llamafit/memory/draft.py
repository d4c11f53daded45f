"""A separate draft model: a second configuration, derived from the main one."""

from dataclasses import replace

from llamafit.core.request import Outputs
from llamafit.memory.configuration import Configuration, DraftSettings, ProbeCorrection
from llamafit.memory.placement import Placement, offloaded_range, without_gpus


def draft_configuration(main: Configuration, draft: DraftSettings) -> Configuration:
    """Mirrors common_base_params_to_speculative: whatever is not named here is inherited."""
    cache = main.cache._replace(type_k=draft.type_k, type_v=draft.type_v)
    if main.build.has_draft_context_per_slot:
        cache = cache._replace(context=draft.context or cache.cells, slots=1)
    return replace(
        main,
        model=draft.model,
        machine=replace(main.machine, blas=False),  # the main model's scratch serves both
        cache=cache,
        outputs=Outputs(),
        host_weights=main.host_weights._replace(expert_cache_mib=0),
        overrides=draft.overrides,
        speculation=None,
        draft=None,
        projector=None,
        loras=(),
        has_control_vectors=False,
        correction=ProbeCorrection(),
    )


def draft_placements(config: Configuration, draft: DraftSettings) -> list[Placement]:
    """Spread over several devices, it is counted whole on each: its split follows the model's."""
    first, end = offloaded_range(config, draft.gpu_layers)
    placements = [Placement((device,), (end - first,), first) for device in draft.devices]
    return placements or [without_gpus(config)]
