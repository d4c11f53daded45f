"""What a build's --help tells about its flags and its behaviour. Version numbers are not used."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

_HELP_COLUMN = 40
_ENTRY = re.compile(r"^-{1,2}[A-Za-z].*(?:\n[ \t].*)*", re.MULTILINE)
_NAMES = re.compile(r"(?:-[\w.-]+,\s+)*-[\w.-]+")


@dataclass(frozen=True, eq=False)
class Dialect:
    """The defaults stand for no build at all: flags that all recent builds have, and where
    those builds differ, the behaviour that needs more memory."""

    arities: Mapping[str, int] = field(default_factory=dict)  # of every flag that the build lists
    variables: frozenset[str] | None = None  # the environment variables that it reads
    can_dry_run: bool = True
    output_first: bool = True  # -ngl counts the output layer first, not last
    default_slots: int = 4
    one_slot_needs_kvu: bool = False  # or else -np 1 means four slots
    late: bool = False  # see `parse_help`
    latent_has_v: bool = False  # MLA allocates a V cache that it never reads
    hybrid_streams_are_whole: bool = False  # each slot of a hybrid model gets all of -c
    draft_per_slot: bool = False
    default_checkpoints: int = 32
    default_cache_ram_mib: int = 8192
    default_draft_tokens: int = 16

    def has(self, flag: str) -> bool:
        return flag in self.arities if self.arities else flag != "--load-mode"


def parse_help(text: str) -> Dialect:
    arities, entries = {}, {}
    for entry in _ENTRY.findall(text.replace("\r", "")):
        head = entry.partition("\n")[0]
        if head[_HELP_COLUMN - 2 : _HELP_COLUMN] == "  ":
            head = head[:_HELP_COLUMN]
        if names := _NAMES.match(head):
            hint = head[names.end() :].strip()
            arity = 2 if re.fullmatch(r"[A-Z]+ [A-Z]+", hint) else int(bool(hint))
            for name in re.split(r",\s+", names[0]):
                arities[name], entries[name] = arity, " ".join(entry.split())

    def default(flag: str, absent: int = 0) -> int:
        match = re.search(r"default: (-?\d+)", entries.get(flag, ""))
        return int(match[1]) if match else absent

    can_fit = "--fit" in arities
    checkpoints = next((f for f in ("--ctx-checkpoints", "--swa-checkpoints") if f in arities), "")
    return Dialect(
        arities=arities,
        variables=frozenset(re.findall(r"\(env: (\w+)\)", text)),
        can_dry_run=can_fit,
        output_first="'auto'" in entries.get("--n-gpu-layers", ""),
        default_slots=4 if can_fit else 1,
        one_slot_needs_kvu=can_fit and default("--parallel") == 1,
        # Such a build has the strict prompt cache, window-sized checkpoints, an f16 mask, logits
        # only for sampled tokens, and quantized-KV scratch inside the compute buffer.
        late="--load-mode" in arities and "--no-mmap" not in arities,
        latent_has_v="--no-kv-unified" not in arities,
        hybrid_streams_are_whole=default(checkpoints) < 32,  # fixed before that default rose
        draft_per_slot="--ctx-size-draft" in arities or "--spec-draft-ctx-size" in arities,
        default_checkpoints=default(checkpoints, 32 if checkpoints else 0),
        default_cache_ram_mib=default("--cache-ram", 8192 if "--cache-ram" in arities else 0),
        default_draft_tokens=default("--spec-draft-n-max", 16),
    )
