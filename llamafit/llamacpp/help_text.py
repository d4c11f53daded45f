"""Parses a build's --help into its capabilities, and infers the rest from the build's age.

A build number counts the commits in the builder's checkout, so conda's builds print one below 200
and a fork prints its own. The flags in the help give a range of possible build numbers. The printed
number is used only if it is in that range. Otherwise the oldest build in the range is assumed.
"""

import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from llamafit.llamacpp.capabilities import Capabilities, flag_named_like

_NUMBER = re.compile(r"^version: (?:\S+ \(build |b?)(\d{1,7})[ ,)]", re.MULTILINE)
_COMMIT = re.compile(r"^version: .*\b([0-9a-f]{7,40})\)", re.MULTILINE)
_MOST_SHALLOW_COMMITS = 1000

_HELP_COLUMN = 40
_ENTRY = re.compile(r"^-{1,2}[A-Za-z].*(?:\n[ \t].*)*", re.MULTILINE)
_NAMES = re.compile(r"(?:-[\w.-]+,\s+)*-[\w.-]+")


class _DatedFlag(NamedTuple):
    """A flag that was added after build `after`, and no later than build `by`."""

    flag: str
    after: int
    by: int


_DATED_FLAGS = (
    _DatedFlag("--fit", 6441, 7423),
    _DatedFlag("--no-kv-unified", 7423, 7880),
    _DatedFlag("--checkpoint-every-n-tokens", 7880, 8646),
    _DatedFlag("--spec-draft-n-max", 8863, 9100),
    _DatedFlag("--checkpoint-min-step", 9222, 9450),
    _DatedFlag("--sse-ping-interval", 9442, 9479),
    _DatedFlag("--cors-origins", 9900, 10566),
    _DatedFlag("--load-mode", 9900, 10566),
    _DatedFlag("--moe-cache-cpu-share", 11981, 12191),
)
_WITHOUT_NO_MMAP = 10600  # --no-mmap was removed in September 2026
_LATEST_WITH_NO_MMAP = 11668

# The first build that is known to have each capability, and the pull request that brought it.
_SINCE = {
    "cpu_moe_moves_merged_experts": 8646,
    "drops_outgrown_scratch": 8863,  # 22155
    "router_reloads": 8863,  # or a little later: build 9222 has it
    "has_f16_mask": 9442,  # 23764
    "reserves_only_sampled_logits": 9479,  # 23861
    "has_window_sized_checkpoints": 9479,  # 23981
    "tensor_split_takes_quantized_cache": 9479,  # 23792
    "fit_counts_addons": 9479,
    "reserves_f16_cache_copy": 9489,  # 23907
    "has_strict_prompt_cache": 9900,  # 25070
    "skips_unused_nextn": 10300,  # 26296
    "maps_exact_ranges": 11669,  # 25309
    "pooling_skips_logits": 11669,
    "splits_rerank_input": 11669,
    "cuts_shared_experts": 11669,
    "has_mtp_beyond_qwen35": 11669,
    "drafts_take_images": 11669,
    "caps_image_tokens": 11517,
    "metrics_let_it_sleep": 11669,  # 27376
    "drafts_keep_logprobs": 11776,  # 27196
}
# These are known only to have been added before --no-mmap was removed.
_UNDATED = (
    "projector_follows_device_flag",
    "copies_weights_for_igpu",
    "mixes_cache_types",
    "keeps_draft_undo_state_in_ram",
    "checkpoints_omit_draft_cache",
    "router_shortens_tags",
    "router_loads_drafts",
    "router_survives_failed_load",
    "fit_multiplies_context",
)
_LAST_TO_DROP_PROJECTOR = 9222
_LAST_WITHOUT_VULKAN_COPY = 9222
_LAST_WITH_SMALL_GEMMA_IMAGES = 9222
_LAST_TO_OPEN_ONLY_USED_CARDS = 7880
_ROTATION_ADDED_AFTER = 7880  # added (21038) just after --checkpoint-every-n-tokens


def parse_help(text: str, build_number: int | None = None) -> Capabilities:
    arities, choices, entries = {}, {}, {}
    for entry in _ENTRY.findall(text.replace("\r", "")):
        head = entry.partition("\n")[0]
        if head[_HELP_COLUMN - 2 : _HELP_COLUMN] == "  ":
            head = head[:_HELP_COLUMN]
        if names := _NAMES.match(head):
            hint = head[names.end() :].strip()
            for name in re.split(r",\s+", names[0]):
                arities[name], entries[name] = _arity(hint), " ".join(entry.split())
                if len(listed := re.split("[,|]", hint.strip("{[]}"))) > 1:
                    choices[name] = tuple(listed)

    def default(flag: str, absent: int = 0) -> int:
        match = re.search(r"default: (-?\d+)", entries.get(flag, ""))
        return int(match[1]) if match else absent

    can_fit = "--fit" in arities
    checkpoints = next((f for f in ("--ctx-checkpoints", "--swa-checkpoints") if f in arities), "")
    return Capabilities(
        arities=arities,
        choices=choices,
        variables=frozenset(re.findall(r"\(env: (\w+)\)", text)),
        flags_of_variables=_flags_of_variables(entries),
        cache_types=_allowed_values(entries.get("--cache-type-k", "") + entries.get("-ctv", "")),
        can_probe=can_fit,
        counts_output_layer_first="'auto'" in entries.get("--n-gpu-layers", ""),
        default_port=default("--port", 8080),
        default_slots=4 if can_fit else 1,
        one_slot_needs_kvu=can_fit and default("--parallel") == 1,
        reads_config_file="--load-mode" in arities,
        latent_cache_has_v="--no-kv-unified" not in arities,
        hybrid_slots_get_whole_context=default(checkpoints) < 32,  # fixed before that default rose
        has_draft_context_per_slot="--ctx-size-draft" in arities
        or "--spec-draft-ctx-size" in arities,
        default_checkpoints=default(checkpoints, 32 if checkpoints else 0),
        default_cache_ram_mib=default("--cache-ram", 8192 if "--cache-ram" in arities else 0),
        default_draft_tokens=default("--spec-draft-n-max", 16),
        shifts_context_by_default="--context-shift" not in arities,
        **dated_capabilities(arities, build_number),
    )


def _flags_of_variables(entries: Mapping[str, str]) -> dict[str, str]:
    """Return the first long flag of each variable that no flag is named like."""
    found: dict[str, str] = {}
    for flag, entry in entries.items():
        for variable in re.findall(r"\(env: (\w+)\)", entry):
            if flag.startswith("--") and flag_named_like(variable) not in entries:
                found.setdefault(variable, flag)
    return found


def _arity(hint: str) -> int:
    """How many values a flag takes, from what the help prints: nothing, `N`, or `START END`."""
    if re.fullmatch(r"[A-Z]+ [A-Z]+", hint):
        return 2
    return 1 if hint else 0


def _allowed_values(entries: str) -> tuple[str, ...]:
    lists = re.findall(r"allowed values: ([\w.-]+(?:, [\w.-]+)*)", entries)
    return tuple(dict.fromkeys(value for listed in lists for value in listed.split(", ")))


def build_number(version_text: str) -> int | None:
    """The number in `version: 9222 (hash)` or `version: 0.7.0 (build 11669, commit hash)`."""
    match = _NUMBER.search(version_text)
    return int(match[1]) if match else None


def build_name(version_text: str) -> str:
    """The build's number, or its commit if the number counts only a shallow checkout."""
    number = build_number(version_text)
    if number and number > _MOST_SHALLOW_COMMITS:
        return str(number)
    commit = _COMMIT.search(version_text)
    return commit[1] if commit else ""


def dated_capabilities(flags: Container[str], number: int | None) -> dict[str, Any]:
    """Fields of `Capabilities`, for a build whose help lists these flags."""
    earliest, latest = _range_of_builds(flags)
    # Rotation costs memory, so assume it from the earliest build that may have it.
    found = {"rotates_quantized_cache": earliest >= _ROTATION_ADDED_AFTER}
    # The same goes for Vulkan's copy (PRs 25494 and 27703): build 9222 lacks it, 11669 has it.
    found["vulkan_copies_cache"] = earliest >= _LAST_WITHOUT_VULKAN_COPY
    found["has_larger_gemma_images"] = earliest >= _LAST_WITH_SMALL_GEMMA_IMAGES
    found["verbose_log_opens_cards"] = earliest >= _LAST_TO_OPEN_ONLY_USED_CARDS
    found["router_takes_aliases"] = "--tags" in flags
    # True from 8248, just after --tags was added, and no longer in 11669.
    found["router_opens_cards"] = "--tags" in flags and not _is_after_no_mmap_removal(flags)
    # True in 9222, false in 11669. False costs memory, so assume the earliest possible change.
    found["no_mmproj_drops_named_projector"] = earliest < _LAST_TO_DROP_PROJECTOR
    if number is not None and earliest <= number and (latest is None or number <= latest):
        earliest = number
    found |= {name: earliest >= since for name, since in _SINCE.items()}
    return found | dict.fromkeys(_UNDATED, _is_after_no_mmap_removal(flags))


def _range_of_builds(flags: Container[str]) -> tuple[int, int | None]:
    """The earliest and latest build numbers that can have these flags. None means no limit."""
    earliest = max((dated.after for dated in _DATED_FLAGS if dated.flag in flags), default=0)
    if _is_after_no_mmap_removal(flags):
        return max(earliest, _WITHOUT_NO_MMAP), None
    missing = (dated.by - 1 for dated in _DATED_FLAGS if dated.after > earliest)
    return earliest, min([*missing, _LATEST_WITH_NO_MMAP])


def _is_after_no_mmap_removal(flags: Container[str]) -> bool:
    return "--load-mode" in flags and "--no-mmap" not in flags
