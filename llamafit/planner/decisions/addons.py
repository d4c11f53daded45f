"""The decisions on what runs beside the model: the projector, a draft, and MTP."""

from collections.abc import Iterator

from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.settings import Settings
from llamafit.memory import images
from llamafit.memory.draft import draft_devices, needs_output_device
from llamafit.model.drafts import MTP
from llamafit.planner import choices
from llamafit.planner.inputs import draft_kinds, mtp_ubatch, projector_place
from llamafit.planner.plan import Decision, Importance, Plan


def draft_kind(plan: Plan) -> Iterator[Decision]:
    """Name the kind that the plan read from the draft's header. Not every build would infer it."""
    kinds = draft_kinds(plan.inputs)
    if not set(kinds) <= set(plan.inputs.settings.spec_type):
        why = "The kind of draft that the file's header describes."
        yield Decision(Settings.spec_type, kinds, why)


def places(plan: Plan) -> Iterator[Decision]:
    settings, machine = plan.inputs.settings, plan.inputs.machine
    if plan.candidate.projector_on_host and settings.mmproj_offload is None:
        yield _projector_on_cpu(plan)
    if not (draft := plan.config.draft):
        return
    names = tuple(device.name for device in draft_devices(plan.config, plan.placement))
    is_open = settings.devices_draft is None and settings.split_mode != "none"
    if settings.split_mode == "tensor" and needs_output_device(draft.model):
        is_open = False  # it takes the model's devices, and a -devd of one would not be split
    if is_open and (names != machine.listed or machine.has_uncertain_device_choice):
        why = "The whole draft is on the device that has the most room."
        if draft.follows_output:
            why = "The draft uses tensors of the model's last layers, so it runs where they are."
        yield Decision(Settings.devices_draft, names, why)
    if settings.gpu_layers_draft is None:
        yield Decision(Settings.gpu_layers_draft, choices.ALL_DRAFT_LAYERS, "All of the draft.")


def _projector_on_cpu(plan: Plan) -> Decision:
    setting = Settings.mmproj_offload
    if projector_place(plan.inputs) != HOST:
        why = "Projector on the CPU, which slows images."
        return Decision(setting, False, why, Importance.SURPRISING, instead={setting: True})
    if plan.inputs.machine.devices:
        why = "Projector on the CPU: it can only use the first GPU."
        return Decision(setting, False, why, Importance.SURPRISING)
    return Decision(setting, False, "The plan uses no GPU.")


def sizes(plan: Plan) -> Iterator[Decision]:
    """Bound the memory of the projector and the draft, with or without a GPU."""
    inputs, draft_type = plan.inputs, plan.candidate.draft_type
    if inputs.projector and inputs.projector.images:
        joins_images = inputs.projector.images.type.joins_images
        if joins_images and inputs.settings.mtmd_batch_max_tokens is None:
            why = "Images are encoded one at a time, since each takes its own buffers."
            yield Decision(Settings.mtmd_batch_max_tokens, 1, why)
        if tokens := images.limit_to_set(inputs.projector, inputs.settings):
            why = "The projector's own limit allows images that no GPU has the memory for."
            yield Decision(Settings.image_max_tokens, tokens, why, Importance.SURPRISING)
    if plan.config.draft and draft_type != "f16":
        yield Decision(
            Settings.cache_type_k_draft,
            draft_type,
            "A smaller cache for the draft changes no answer.",
            Importance.TRADEOFF,
            instead={Settings.cache_type_k_draft: "f16", Settings.cache_type_v_draft: "f16"},
        )
        yield Decision(Settings.cache_type_v_draft, draft_type, "The type of -ctkd.")


def mtp(plan: Plan) -> Iterator[Decision]:
    inputs, tokens = plan.inputs, plan.candidate.mtp_tokens
    if not tokens:
        return
    yield Decision(
        Settings.spec_type,
        (MTP,),
        "MTP is on: the model drafts its own tokens. --spec-type none turns it off.",
        Importance.SURPRISING,
        instead={Settings.spec_type: ("none",)},
    )
    if inputs.settings.draft_max is None and tokens != inputs.build.default_draft_tokens:
        yield Decision(Settings.draft_max, tokens, "The fastest number of tokens to draft here.")
    if ubatch := mtp_ubatch(inputs, plan.candidate.ubatch):
        why = "MTP runs only the NextN block, which needs no large micro-batch."
        yield Decision(Settings.ubatch_size_draft, ubatch, why)
