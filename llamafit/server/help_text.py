"""What a build's --help tells about its flags and its behaviour."""

import re

from llamafit.core.capabilities import Capabilities
from llamafit.server.history import dated_capabilities

_HELP_COLUMN = 40
_ENTRY = re.compile(r"^-{1,2}[A-Za-z].*(?:\n[ \t].*)*", re.MULTILINE)
_NAMES = re.compile(r"(?:-[\w.-]+,\s+)*-[\w.-]+")


def _arity(hint: str) -> int:
    """From what the help prints after a flag: nothing, `N`, or `START END`."""
    if re.fullmatch(r"[A-Z]+ [A-Z]+", hint):
        return 2
    return 1 if hint else 0


def _allowed_values(entries: str) -> tuple[str, ...]:
    lists = re.findall(r"allowed values: ([\w.-]+(?:, [\w.-]+)*)", entries)
    return tuple(dict.fromkeys(value for listed in lists for value in listed.split(", ")))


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
