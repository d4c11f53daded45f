"""What a build's --help tells about its flags and its behaviour. Version numbers are not used."""

import re

from llamafit.core.capabilities import Capabilities

_HELP_COLUMN = 40
_ENTRY = re.compile(r"^-{1,2}[A-Za-z].*(?:\n[ \t].*)*", re.MULTILINE)
_NAMES = re.compile(r"(?:-[\w.-]+,\s+)*-[\w.-]+")


def _arity(hint: str) -> int:
    """From what the help prints after a flag: nothing, `N`, or `START END`."""
    if re.fullmatch(r"[A-Z]+ [A-Z]+", hint):
        return 2
    return 1 if hint else 0


def parse_help(text: str) -> Capabilities:
    arities, entries = {}, {}
    for entry in _ENTRY.findall(text.replace("\r", "")):
        head = entry.partition("\n")[0]
        if head[_HELP_COLUMN - 2 : _HELP_COLUMN] == "  ":
            head = head[:_HELP_COLUMN]
        if names := _NAMES.match(head):
            hint = head[names.end() :].strip()
            for name in re.split(r",\s+", names[0]):
                arities[name], entries[name] = _arity(hint), " ".join(entry.split())

    def default(flag: str, absent: int = 0) -> int:
        match = re.search(r"default: (-?\d+)", entries.get(flag, ""))
        return int(match[1]) if match else absent

    # --no-mmap went in September 2026, after every behaviour that is dated by this sign.
    is_late = "--load-mode" in arities and "--no-mmap" not in arities
    can_fit = "--fit" in arities
    checkpoints = next((f for f in ("--ctx-checkpoints", "--swa-checkpoints") if f in arities), "")
    return Capabilities(
        arities=arities,
        variables=frozenset(re.findall(r"\(env: (\w+)\)", text)),
        can_probe=can_fit,
        counts_output_layer_first="'auto'" in entries.get("--n-gpu-layers", ""),
        default_slots=4 if can_fit else 1,
        one_slot_needs_kvu=can_fit and default("--parallel") == 1,
        cpu_moe_moves_merged_experts=is_late,
        projector_follows_device_flag=is_late,
        skips_unused_nextn=is_late,
        copies_weights_for_igpu=is_late,
        maps_exact_ranges=is_late,
        mixes_cache_types=is_late,
        has_f16_mask=is_late,
        reserves_only_sampled_logits=is_late,
        reserves_f16_cache_copy=is_late,
        drops_outgrown_scratch=is_late,
        keeps_draft_undo_state_in_ram=is_late,
        checkpoints_omit_draft_cache=is_late,
        has_strict_prompt_cache=is_late,
        has_window_sized_checkpoints=is_late,
        reads_config_file="--load-mode" in arities,
        latent_cache_has_v="--no-kv-unified" not in arities,
        hybrid_slots_get_whole_context=default(checkpoints) < 32,  # fixed before that default rose
        has_draft_context_per_slot="--ctx-size-draft" in arities
        or "--spec-draft-ctx-size" in arities,
        default_checkpoints=default(checkpoints, 32 if checkpoints else 0),
        default_cache_ram_mib=default("--cache-ram", 8192 if "--cache-ram" in arities else 0),
        default_draft_tokens=default("--spec-draft-n-max", 16),
    )
