"""The decisions on conversations: the context, its cache and slots, batches and caches in RAM."""

from collections.abc import Iterator

from llamafit.llamacpp.settings import Settings
from llamafit.planner import choices
from llamafit.planner.plan import Decision, Importance, Plan
from llamafit.planner.rereading import cache_ram_mib_for, checkpoint_step
from llamafit.planner.tight_lines import leaving_the_margin
from llamafit.text import plural
from llamafit.units import MIB, format_size

_ONLY_JUST = 1.05
_NO_CONVERSATIONS = "A server that only embeds or reranks has no conversation to keep."


def kv_cache(plan: Plan) -> Iterator[Decision]:
    settings, chosen = plan.inputs.settings, plan.candidate
    if settings.ctx_size is None:
        yield _context(plan)
    if settings.cache_type_k is None:
        yield _key_type(plan)
    if settings.cache_type_v is None:
        why = "The type of -ctk, where the model and the build allow that."
        yield Decision(
            Settings.cache_type_v, chosen.type_v, why, _routine_if(chosen.type_v == "f16")
        )
    if settings.parallel is None:
        is_default = chosen.kv_unified and chosen.slots == plan.inputs.build.default_slots
        yield Decision(Settings.parallel, chosen.slots, _why_slots(plan), _routine_if(is_default))
    if chosen.kv_unified and not settings.kv_unified:
        why = "One cache, as the server has by default."
        if chosen.slots > 1 and plan.config.model.has_kv:
            why = "The slots share one context, and requests that together need more all fail."
        yield Decision(Settings.kv_unified, True, why, Importance.ROUTINE)
    if chosen.swa_full:
        yield Decision(
            Settings.swa_full,
            True,
            "Spare memory lets the model go back to any token, but a long context is slower.",
            Importance.TRADEOFF,
            # No flag turns it off, but llamafit leaves it out where the user asks for checkpoints.
            instead={Settings.ctx_checkpoints: plan.inputs.build.default_checkpoints},
        )


def _routine_if(is_default: bool) -> Importance:
    return Importance.ROUTINE if is_default else Importance.USUAL


def _context(plan: Plan) -> Decision:
    inputs, total, each = plan.inputs, plan.context, plan.base_context
    if inputs.steady_context:
        why = "It does not follow the free memory, so that the files of --slot-save-path still fit."
        return Decision(Settings.ctx_size, total, why)
    if choices.given_context(inputs):
        why = "The tokens that you gave each conversation, times their number."
        return Decision(Settings.ctx_size, total, why)
    trained = choices.trained_context(inputs)
    if each >= trained:
        if not inputs.generates and plan.config.cache.cells < inputs.model.trained_context:
            why = "Enough for the inputs of an embedder. Give -c for longer ones."
        elif each < total:
            why = "All that the model was trained on, for each slot."
        else:
            why = "All that the model was trained on."
        return Decision(Settings.ctx_size, total, why)
    is_at_limit = each == plan.search_limits.longest_context
    has_no_margin = plan.search_limits == leaving_the_margin(plan.search_limits)
    if not plan.fits or (is_at_limit and has_no_margin):
        why = "Memory is short, so the context is too."
        return Decision(Settings.ctx_size, total, why, Importance.TRADEOFF)
    if is_at_limit:
        why = f"Less than the model's {trained:,} tokens, to leave room for other models."
        return Decision(Settings.ctx_size, total, why, Importance.TRADEOFF)
    longer = {Settings.ctx_size: min(2 * each, trained)}
    if _spares_other_programs(plan):
        why = "A longer one would take RAM from other programs. Give -c to have it all the same."
        importance = Importance.TRADEOFF if plan.has_wishes else Importance.SURPRISING
        return Decision(Settings.ctx_size, total, why, importance, longer)
    if cause := _what_limits_context(plan):
        return Decision(Settings.ctx_size, total, cause, Importance.TRADEOFF, longer)
    why = "A longer one would cost more than it is worth."  # its comparison says what
    return Decision(Settings.ctx_size, total, why, Importance.ROUTINE, longer)


def _spares_other_programs(plan: Plan) -> bool:
    """True if the context ends where the RAM for wishes does, and not where a pool is full."""
    left_bytes = plan.bytes_left_for_wishes
    if left_bytes is None or plan.host.is_nearly_full or not plan.host.bytes_of("kv"):
        return False
    if any(pool.is_nearly_full for pool in plan.device_pools) and left_bytes >= 0:
        return False
    return plan.base_context == plan.context and left_bytes < plan.host.bytes_of("kv") // 4


def _what_limits_context(plan: Plan) -> str | None:
    """Name the cause, where the plan itself shows it."""
    if plan.base_context < plan.context:
        return "Long enough for each slot, so the rest of the memory goes to further slots."
    if not plan.config.model.has_kv:
        return None
    if _has_no_room_to_save_more(plan):
        return "RAM has no room to save a longer conversation."
    full = [pool.name for pool in plan.device_pools if pool.bytes_of("kv") and pool.is_nearly_full]
    if full and plan.ram_weight_bytes:
        return "The GPU is full, so a longer one would be slower."
    if full:
        return f"It fills what the weights leave of {', '.join(full)}."
    if plan.host.bytes_of("kv"):
        return "It leaves RAM for saved conversations and for other programs."
    return None


def _has_no_room_to_save_more(plan: Plan) -> bool:
    """True if RAM is full, and the prompt cache only just holds one conversation."""
    if plan.inputs.settings.cache_ram is not None or not plan.host.is_nearly_full:
        return False
    needed_mib = cache_ram_mib_for(plan.snapshot, plan.limits.checkpoints, conversations=1)
    return needed_mib <= plan.limits.cache_ram_mib <= needed_mib * _ONLY_JUST


def _key_type(plan: Plan) -> Decision:
    setting, chosen = Settings.cache_type_k, plan.candidate.type_k
    if plan.inputs.settings.cache_type_v:
        why = "Follows the type that you gave, as far as it can: most builds need a matching pair."
        return Decision(setting, chosen, why, _routine_if(chosen == "f16"))
    if not plan.config.model.has_kv:
        why = "The server's default. This model has no KV cache."
        return Decision(setting, chosen, why, Importance.ROUTINE)
    if plan.inputs.settings.slot_save_path:
        why = "The files of --slot-save-path load only into the type that saved them."
        return Decision(setting, chosen, why, Importance.ROUTINE)
    if chosen == "f16":
        return Decision(setting, chosen, "Full quality.", Importance.ROUTINE)
    why = "A KV cache of about half the size."
    return Decision(setting, chosen, why, Importance.TRADEOFF, instead={setting: "f16"})


def _why_slots(plan: Plan) -> str:
    inputs, settings, slots = plan.inputs, plan.inputs.settings, plan.candidate.slots
    if inputs.users:
        return "A slot for each user, with a context that the others cannot take."
    if not inputs.holds_conversations:
        return f"{plural(slots, 'request')} at a time."
    if settings.kv_unified_per_slot:
        return "As many as the context holds with your --kv-unified-per-slot."
    if settings.kv_unified:
        return "The server's default, for the shared context of your -kvu."
    if settings.slot_save_path:
        return "The files of --slot-save-path load only with the slots that saved them."
    if slots == 1:
        return "Requests take turns, so none fails because another has filled the context."
    if settings.ctx_size:
        return "Your -c holds the model's whole context this many times."
    return "There is room for this many long conversations, each in a cache of its own."


def batch(plan: Plan) -> Iterator[Decision]:
    inputs, chosen = plan.inputs, plan.candidate.ubatch
    setting, default = Settings.ubatch_size, choices.usual_ubatch(inputs)
    if not inputs.settings.ubatch_size and chosen not in (default, min(default, plan.context)):
        if choices.ubatch_follows_context(inputs):
            why = "An input has to fit in one micro-batch, so that is as long as it can be."
            yield Decision(setting, chosen, why)
        elif default < chosen <= choices.ubatch_for_image(inputs):
            yield Decision(setting, chosen, "The largest image has to fit in one micro-batch.")
        else:
            why = "Larger, to read prompts faster."
            if chosen < default:
                why = "Smaller, to save memory."
            instead = {setting: choices.default_ubatch(inputs, plan.context)}
            yield Decision(setting, chosen, why, Importance.TRADEOFF, instead)
    if not inputs.settings.batch_size and chosen > inputs.build.default_batch:
        yield Decision(Settings.batch_size, chosen, "The server would lower -ub to this.")
    elif not inputs.settings.batch_size and plan.config.batch < inputs.build.default_batch:
        why = (
            "An image can be larger than your -ub. It is read in parts, or the server would abort."
        )
        yield Decision(Settings.batch_size, plan.config.batch, why, Importance.SURPRISING)


def ram_caches(plan: Plan) -> Iterator[Decision]:
    inputs, settings, limits = plan.inputs, plan.inputs.settings, plan.limits
    if settings.cache_ram is None:
        importance = _routine_if(limits.cache_ram_mib == inputs.build.default_cache_ram_mib)
        yield Decision(Settings.cache_ram, limits.cache_ram_mib, _why_cache_ram(plan), importance)
    if settings.ctx_checkpoints is None:
        is_default = limits.checkpoints == inputs.build.default_checkpoints
        importance = _routine_if(is_default and not plan.snapshot.checkpoint_bytes)
        why = _why_checkpoints(plan)
        yield Decision(Settings.ctx_checkpoints, limits.checkpoints, why, importance)
    can_spread = (
        plan.snapshot.checkpoint_bytes and inputs.holds_conversations and not plan.lacks_checkpoints
    )
    if can_spread and settings.checkpoint_min_step is None and settings.checkpoint_every is None:
        step = checkpoint_step(plan.snapshot, limits.checkpoints)
        why = "With this spacing, the checkpoints cover a full conversation."
        if inputs.build.has("--checkpoint-min-step"):
            yield Decision(Settings.checkpoint_min_step, step, why)
        elif inputs.build.has("--checkpoint-every-n-tokens"):
            yield Decision(Settings.checkpoint_every, step, why)
    has_own_caches = choices.chooses_slots(inputs) and plan.config.cache.streams > 1
    if has_own_caches and limits.cache_ram_mib and settings.cache_idle_slots is None:
        why = "An idle slot keeps its conversation, so a copy would only crowd the prompt cache."
        yield Decision(Settings.cache_idle_slots, False, why)


def _why_cache_ram(plan: Plan) -> str:
    if not plan.inputs.holds_conversations:
        return _NO_CONVERSATIONS
    if not plan.limits.cache_ram_mib:
        return "RAM has no room to save a conversation."
    if plan.loses_conversations:
        return "All that RAM has room for, which saves only shorter conversations."
    each_bytes = plan.snapshot.entry_bytes(plan.conversation_tokens, plan.limits.checkpoints)
    count = max(plan.limits.cache_ram_mib * MIB // max(each_bytes, 1), 1)
    conversations = plural(count, "full conversation")
    return f"Room to save {conversations}. One takes {format_size(each_bytes)}."


def _why_checkpoints(plan: Plan) -> str:
    each_bytes = plan.snapshot.checkpoint_bytes
    if not plan.inputs.generates:
        return _NO_CONVERSATIONS
    if not each_bytes:
        return "The server's default. This plan makes none."
    if plan.lacks_checkpoints:
        return f"RAM has no room for more: each takes {format_size(each_bytes)}."
    return "Places to go back to, so that an edit does not cost the whole history."
