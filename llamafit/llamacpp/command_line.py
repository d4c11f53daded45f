"""Splits a command line into llamafit's options, llama-server's flags, and the model."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.settings import (
    BY_FLAG,
)

FLAG = re.compile(r"--?[A-Za-z]")
# With one of these the server prints something and exits, so there is nothing to plan.
PRINT_AND_EXIT_FLAGS = (
    "--version",
    "--list-devices",
    "--cache-list",
    "-cl",
    "--completion-bash",
    "--license",
    "--usage",
    "--help",
    "-h",
)

# Flags that take no value. Used only if there is no build whose --help can be read.
_SWITCHES = """
    --jinja --metrics --props --slots --log-disable --log-prefix
    --log-timestamps --cont-batching -cb -nocb --warmup --webui --ui --special -sp
    --ignore-eos --check-tensors --cache-prompt --cache-idle-slots --lora-init-without-apply --perf
    --escape -e --spm-infill --reuse-port --prefill-assistant --log-jsonl --cors-credentials
    --ui-mcp-proxy --webui-mcp-proxy -ag --agent -no-ag
    --models-autoload --reasoning-preserve --skip-chat-parsing
"""

# -fa used to be a switch, and is still typed as one. --fit is one in ik_llama.cpp.
_SOMETIMES_SWITCHES = ("-fa", "--flash-attn", "--fit")


class SplitLine(NamedTuple):
    own: list[tuple[str, ...]]  # llamafit's options, each with its value
    server: list[tuple[str, ...]]  # llama-server's flags, each with its values
    loose: list[str]  # words that belong to no flag, such as the model
    as_typed: Sequence[str] = ()  # every word but llamafit's options, unchanged and in order


def split_line(
    words: Sequence[str], own_arities: Mapping[str, int], build: Capabilities
) -> SplitLine:
    """Groups the words into llamafit's options, the server's flags and loose words.

    As in llama-server, a flag's value is the next word, even if that looks like a flag."""
    as_typed: list[str] = []
    line, rest = SplitLine([], [], [], as_typed), list(reversed(words))
    while rest:
        word = rest.pop()
        if word == "--":
            own_arities = {}
            continue
        if not FLAG.match(word):
            line.loose.append(word)
            as_typed.append(word)
            continue
        name, equals, attached = word.partition("=")
        name = name.replace("_", "-") if name.startswith("--") else name
        arity = own_arities.get(name, build.arities.get(name, usual_arity(name)))
        if rest and not equals and (arity is None or name in _SOMETIMES_SWITCHES):
            arity = 1 if _is_value_of(name, rest[-1], has_model=bool(line.loose)) else 0
        group = [name, attached] if equals else [name]
        while rest and len(group) <= (arity or 0):
            group.append(rest.pop())
        if name in own_arities:
            line.own.append(tuple(group))
        else:
            line.server.append(tuple(group))
            as_typed += [word, *group[2 if equals else 1 :]]
    return line


def _is_value_of(name: str, word: str, has_model: bool) -> bool:
    """Whether `word` is the value of a flag that may or may not take one."""
    if name in _SOMETIMES_SWITCHES:
        return word in ("0", "1", "-1") or (word.isalpha() and not os.path.exists(word))
    is_model = word.endswith(".gguf") and not has_model
    return not (FLAG.match(word) or word == "--" or is_model)


def usual_arity(name: str) -> int | None:
    """How many values a flag takes in recent builds, if we know."""
    if flag := BY_FLAG.get(name):
        return 0 if flag.read is None else 1
    if name in _SWITCHES.split() or name.startswith("--no-") or is_preset(name):
        return 0
    return 2 if name == "--control-vector-layer-range" else None


def is_preset(name: str) -> bool:
    """Whether this is a built-in preset's flag. Its model and settings are unknown to llamafit."""
    return (
        name.startswith("--") and name.endswith(("-default", "-spec")) and name != "--spec-default"
    )
