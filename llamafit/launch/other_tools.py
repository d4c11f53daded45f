"""Translates a llama-server command for llama-bench or llama-cli, which take different flags."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from llamafit.launch.steps import ModelLaunch
from llamafit.llamacpp import process
from llamafit.llamacpp.arguments import Argument, to_settings
from llamafit.llamacpp.build import ANSWER_LIMIT_S, Server, path_folders, programs_named
from llamafit.llamacpp.command import argument_for
from llamafit.llamacpp.help_text import parse_help
from llamafit.llamacpp.settings import EXPOSING, Settings
from llamafit.llamacpp.values import ALL_LAYERS, MANY_LAYERS

_Words = tuple[str, ...]

# llama-bench reads these as the server does.
_SAME_IN_BENCH = (
    "-t", "--threads", "-C", "--cpu-mask", "--cpu-strict", "--poll", "--prio", "--numa",
    "-lzm", "--lazy-mode",
)  # fmt: skip
# llama-bench has no flag for these, although they affect the server's speed.
_NOT_IN_BENCH = (
    Settings.model_draft,
    Settings.hf_repo_draft,
    Settings.spec_type,
    Settings.lora,
    Settings.override_kv,
    Settings.swa_full,
    Settings.moe_cache_mib,
    Settings.model_url,
)
# llama-cli runs one conversation, which would get only part of the context with several slots.
_NOT_FOR_CLI = (
    Settings.parallel,
    Settings.kv_unified,
    Settings.kv_unified_per_slot,
    Settings.cache_idle_slots,
    Settings.checkpoint_min_step,
    Settings.checkpoint_every,
    *EXPOSING,
    Settings.api_key,
    Settings.alias,
)
# Used if llama-cli is not installed, so that its --help cannot be read.
_SERVER_ONLY = re.compile(
    r"--(no-)?(metrics|props|slots?|web|ui|cont-batching|cache-(reuse|prompt|idle)|embed|rerank"
    r"|pooling|threads-http|timeout|path|cors|prefill-assistant|sleep-idle|reuse-port)|-(no)?cb$"
)


class Tool(NamedTuple):
    program: str
    help_text: str  # empty if it is not installed


class Translation(NamedTuple):
    arguments: list[Argument]
    left_out: list[str]  # the dropped flags to warn about


def translate_for_tool(name: str, launch: ModelLaunch) -> ModelLaunch:
    """Return the launch with its command translated. `name` is `bench` or `cli`."""
    job, plan, command = launch.job, launch.plan, launch.command
    tool = find_tool(f"llama-{name}", job.found.server)
    line = [*command.passed, *command.chosen]
    if name == "cli":
        if plan.base_context < plan.context:
            one_slot = argument_for("-c", str(plan.base_context))
            line = [one_slot if a.setting is Settings.ctx_size else a for a in line]
        arguments, left_out = for_cli(line, tool)
        # Unset the variable for -np, which llama-cli would read too.
        slots = [a.variable for a in job.arguments if a.variable and a.setting is Settings.parallel]
        unset = tuple(dict.fromkeys([*command.unset, *slots]))
    else:
        inherited = [a for a in job.arguments if a.variable and a.variable not in command.unset]
        has_load_mode = job.build.has("--load-mode")
        arguments, left_out = for_bench(inherited + line, plan.candidate.flash, tool, has_load_mode)
        unset = ()
        if job.options.turn:
            turn = plan.turn
            for flag, tokens in (("-p", turn.prompt), ("-n", turn.reply), ("-d", turn.depth)):
                arguments.append(argument_for(flag, str(tokens)))
    if left_out:
        flags = ", ".join(dict.fromkeys(left_out))
        launch = launch.add_warnings(f"Left out, since llama-{name} has no such flag: {flags}.")
    command = replace(
        command, program=(tool.program,), passed=tuple(arguments), chosen=(), unset=unset
    )
    return replace(launch, command=command)


def find_tool(name: str, server: Server | None) -> Tool:
    """Finds the tool beside the server, where it is of the same build, or else on PATH."""
    if not server:
        return Tool(name, "")
    folders = [os.path.dirname(path) for path in (server.path, os.path.realpath(server.path))]
    path = next(programs_named(name, [*folders, *path_folders(server.environment)]), None)
    if not path:
        return Tool(name, "")
    output = process.run([path, "--help"], server.environment, ANSWER_LIMIT_S)
    return Tool(path, output.text if output.status == 0 else "")


def for_cli(arguments: Sequence[Argument], cli: Tool) -> Translation:
    known = parse_help(cli.help_text).arities
    kept, left_out = [], []
    for argument in arguments:
        if not argument.words or argument.setting in _NOT_FOR_CLI:
            continue
        name = argument.words[0]
        if name in known or not (known or _SERVER_ONLY.match(name)):
            kept.append(argument)
        else:
            left_out.append(name)
    return Translation(kept, left_out)


def for_bench(
    arguments: Sequence[Argument], flash: bool, bench: Tool, has_load_mode: bool
) -> Translation:
    """Translates for llama-bench. It reads no variables, so `arguments` must include theirs.

    `has_load_mode` describes the server, and is used if llama-bench's --help is unavailable."""
    help_by_flag = dict(re.findall(r"^ +(-[\w-]+)(.*)", bench.help_text, re.MULTILINE))
    arguments = [_parse_value(argument) for argument in arguments if argument.words]
    settings = to_settings(arguments)
    wanted = [
        *_file_flags(settings),
        *_placement_flags(settings, arguments, help_by_flag),
        *_cache_flags(
            settings,
            flash,
            takes_on_off="auto" in help_by_flag["-fa"] if help_by_flag else has_load_mode,
        ),
        *_loading_flags(settings, "-lm" in help_by_flag if help_by_flag else has_load_mode),
    ]
    kept = [Argument(words) for words in wanted if not help_by_flag or words[0] in help_by_flag]
    left_out = [words[0] for words in wanted if help_by_flag and words[0] not in help_by_flag]
    # Keep only the last of a repeated flag, or llama-bench would run both values.
    same = {a.words[0]: a for a in arguments if a.words[0] in _SAME_IN_BENCH}
    left_out += [a.words[0] for a in arguments if a.setting in _NOT_IN_BENCH]
    return Translation([*kept, *same.values()], left_out)


def _parse_value(argument: Argument) -> Argument:
    """Fills in `value`, which the arguments that llamafit chose do not have yet."""
    if not argument.row or argument.value is not None:
        return argument
    return argument._replace(value=argument.row.value_of(argument.words))


def _flags_with_values(*pairs: tuple[str, object]) -> Iterator[_Words]:
    for name, value in pairs:
        if value is not None:
            yield name, str(value)


def _file_flags(settings: Settings) -> Iterator[_Words]:
    yield from _flags_with_values(
        ("-m", settings.model), ("-hf", settings.hf_repo), ("-hff", settings.hf_file)
    )


def _placement_flags(
    settings: Settings, arguments: Sequence[Argument], help_by_flag: Mapping[str, str]
) -> Iterator[_Words]:
    """The placement flags. In llama-bench a comma means another run, so lists use `/` or `;`."""
    layers = MANY_LAYERS if settings.gpu_layers == ALL_LAYERS else settings.gpu_layers
    yield from _flags_with_values(("-rpc", settings.rpc), ("-ngl", layers))
    if settings.devices is not None:
        yield "-dev", "/".join(settings.devices) or "none"
    if settings.tensor_split:
        yield "-ts", "/".join(f"{share:g}" for share in settings.tensor_split)
    if settings.split_mode != "layer":
        yield "-sm", settings.split_mode
    if settings.main_gpu:
        yield "-mg", str(settings.main_gpu)
    overrides = [a.words for a in arguments if a.setting is Settings.override_tensor]
    is_count = len(overrides) == 1 and overrides[0][0] in Settings.n_cpu_moe.flags
    if is_count and (not help_by_flag or "-ncmoe" in help_by_flag):
        yield "-ncmoe", overrides[0][1]
    elif settings.override_tensor:
        yield "-ot", ";".join(f"{pattern}={buffer}" for pattern, buffer in settings.override_tensor)


def _cache_flags(settings: Settings, flash: bool, takes_on_off: bool) -> Iterator[_Words]:
    yield from _flags_with_values(("-b", settings.batch_size), ("-ub", settings.ubatch_size))
    yield from _flags_with_values(("-ctk", settings.cache_type_k), ("-ctv", settings.cache_type_v))
    # Always pass -fa: an older llama-bench defaults to off, although its server defaults to on.
    on, off = ("on", "off") if takes_on_off else ("1", "0")
    yield "-fa", on if flash else off
    if not settings.kv_offload:
        yield "-nkvo", "1"
    if settings.embeddings:
        yield "-embd", "1"


def _loading_flags(settings: Settings, has_load_mode: bool) -> Iterator[_Words]:
    if settings.load_mode:
        yield "-lm", settings.load_mode
    elif settings.direct_io:
        yield ("-lm", "dio") if has_load_mode else ("-dio", "1")
    elif settings.mmap is False:
        yield ("-lm", "none") if has_load_mode else ("-mmp", "0")
    if not settings.op_offload:
        yield "-nopo", "1"
    if settings.no_host:
        yield "--no-host", "1"
    if settings.repack is False:
        yield "--repack", "0"
