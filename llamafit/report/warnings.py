"""The sentence for each warning."""

from collections.abc import Callable, Iterable, Sequence

from llamafit.advice import Advice, Warn
from llamafit.hardware.machine import place_name
from llamafit.llamacpp.install import GpuBuild, how_to_get
from llamafit.llamacpp.newest_build import NEWEST_NUMBER
from llamafit.planner.plan import Plan
from llamafit.report.hints import HINTS
from llamafit.report.rereading import REREADING
from llamafit.report.words import cache_type
from llamafit.text import plural
from llamafit.units import GIB, format_size, round_up

LOST_LOGPROBS = "With a draft, this build reports false logprobs; builds from 11776 do not"


def warning_text(warning: Advice) -> str:
    sentence = SENTENCES[Warn(warning.kind)]
    if not isinstance(sentence, str):
        return sentence(**warning.facts)
    shown = {}
    for name, fact in warning.facts.items():
        if name.endswith("_bytes"):
            shown[name] = format_size(fact)
        elif isinstance(fact, list | tuple):
            shown[name] = ", ".join(fact)
        else:
            shown[name] = fact
    return sentence.format(**shown)


def warning_texts(warnings: Iterable[Advice]) -> list[str]:
    return [warning_text(warning) for warning in warnings]


def shortfall(plan: Plan) -> str:
    """Why a plan does not fit."""
    sentences = []
    for pool in plan.shortfalls:
        margin = f" and a margin of {format_size(pool.margin_bytes)}" if pool.margin_bytes else ""
        sentences.append(
            f"{place_name(pool.name)} is short by "
            f"{format_size(pool.short_bytes)}: it has {format_size(pool.available_bytes)} "
            f"for {format_size(pool.planned_bytes)}{margin}."
        )
    if not sentences:
        return "--gpu-only was given, and there is no GPU to use."
    if plan.inputs.settings.gpu_only and plan.vram_needed_bytes:
        sentences.append(_vram_needed(plan))
    return " ".join([*sentences, *warning_texts(plan.hints)])


def _vram_needed(plan: Plan) -> str:
    size = f"{round_up(plan.vram_needed_bytes, GIB) // GIB} GiB"
    if len(plan.placement.devices) > 1:
        vram = f"About {size} of VRAM across these cards"
    else:
        vram = f"An idle card with {size} of VRAM"
    return f"{vram} would do, for {plan.context:,} tokens in a {cache_type(plan)} cache."


def _forced(plan: Plan) -> str:
    return f"Going on by --force, though it does not fit. {shortfall(plan)}"


def _no_plan(why: str) -> str:
    end = "" if why.endswith((".", "?")) else "."
    return f"The line is passed on with no plan: {why}{end}"


def _late_shortfall(plan: Plan) -> str:
    """At what a plan that loads would run out of memory."""
    pool = max(plan.shortfalls, key=lambda pool: pool.short_bytes)
    short = f"{place_name(pool.name)} may be {format_size(pool.short_bytes)} short"
    if not pool.device and pool.short_bytes <= plan.inputs.machine.ram_headroom_bytes:
        return f"it takes {format_size(pool.short_bytes)} of the RAM left for other programs"
    if not pool.device and pool.short_bytes <= plan.mapped_bytes:
        return f"{short}, so that weights are read from disk again and again"
    if pool.device and not pool.bytes_of("weights"):
        return f"{short}; it has no layers, so --device could leave it out"
    if pool.short_bytes > pool.bytes_of("scratch", "checkpoints", "prompt_cache"):
        return f"{short} at the first request"
    if pool.bytes_of("projector"):
        return f"{short} at a large image or a long prompt"
    return f"{short} at a long prompt"


def _may_fail_later(plan: Plan) -> str:
    return (
        f"This should load, but {_late_shortfall(plan)}. "
        "`llamafit check` with this model and its flags tries it."
    )


def _would_fail_later(plan: Plan, context: int | None) -> str:
    shorter = f"It fits with -c {context}. " if context else ""
    return (
        f"The plan saves memory, since with the line as written {_late_shortfall(plan)}. "
        f"{shorter}To keep it as it is, add --fit off, and try that with `llamafit check`."
    )


def _extra_values(flag: str, values: int, gpus: int) -> str:
    return (
        f"{flag} has {plural(values, 'value')} for {plural(gpus, 'GPU')}. "
        "Those that have no GPU are ignored."
    )


def _thread_for_every_cpu(threads: int, cores: int) -> str:
    return (
        f"-t {threads} starts a thread for every CPU, but the server can use only "
        f"{plural(cores, 'physical core')}. Give -t {cores}, or leave -t out."
    )


def _too_many_threads(threads: int, cores: int) -> str:
    return (
        f"-t {threads} is above the {plural(cores, 'physical core')} that the server can use, "
        f"which can make it many times slower. Give -t {cores}, or leave -t out."
    )


def _cache_ram_too_large(mib: int, planned_bytes: int) -> str:
    fault = "has no limit in bytes" if mib < 0 else "is more than RAM has room for"
    return (
        f"--cache-ram {mib} {fault}, so the server may run out of RAM as conversations are saved. "
        f"The plan counts on {format_size(planned_bytes)}: to be safe, leave the flag out."
    )


def _no_server(is_real: bool) -> str:
    text = f"No llama-server was found, so this is for llama.cpp's build {NEWEST_NUMBER}."
    return f"{text} {how_to_get()}" if is_real else text


def _cpu_only_build(gpu: str, build: GpuBuild) -> str:
    text = (
        f"This llama-server sees no GPU, though the machine has one ({gpu}), so it is likely a "
        f"CPU-only build. To get one for the GPU, run `{build.command}`"
    )
    if build.replaces_server:
        return text
    return f"{text}. Then either remove the old build or add --server {build.path or 'NEW_PATH'}."


def _unconfirmed(parts: Sequence[Advice]) -> str:
    return " ".join(warning_texts(parts))


def _unknown_architecture(architecture: str, probed: bool) -> str:
    then = (
        "The plan rests on what llama-server reports." if probed else "It errs on the large side."
    )
    return f"llamafit has no rules for the caches of the architecture {architecture}. {then}"


def _for_some_models(names: Sequence[str], warning: Advice) -> str:
    return f"{', '.join(names)}: {warning_text(warning)}"


def _renamed_in_preset(name: str, new_name: str, has_alias: bool) -> str:
    either = " Requests may use either." if has_alias else ""
    return f"A preset cannot hold the name {name}, so the router lists it as {new_name}.{either}"


# A template names the warning's facts. One that ends in _bytes is shown as a size, and a list with
# commas. A function takes the facts as its arguments.
SENTENCES: dict[Warn, str | Callable[..., str]] = {
    # The command line
    Warn.DECIMAL_COMMA: (
        "{option} {whole},{rest} was read as one size, {whole}.{rest}. "
        "For two cards, give each its unit: {whole}{unit},{rest}."
    ),
    Warn.EXTRA_VALUES: _extra_values,
    Warn.UNLISTED_FLAG: "This llama-server does not list {flag}, and may refuse it.",
    Warn.READ_AS: "{given} is read as {words}.",
    Warn.VARIABLE_IS_OFF: "llama-server takes {given} for off. To turn it on, set {variable}=1.",
    Warn.FLAGS_TRANSLATED: "This llama-server no longer has {given}, so it gets {words}.",
    Warn.FLAGS_SUPERSEDED: "This llama-server no longer has {given}, so --load-mode decides.",
    Warn.SERVER_IGNORED: "--server is ignored, since the --machine file describes the build too.",
    Warn.MODELFILE_IGNORED: (
        "The template, system prompt and parameters of Ollama's Modelfile do not carry over. "
        "`ollama show --modelfile` lists them; give those you need as flags, such as --temp."
    ),
    Warn.UNUSED_PROJECTOR: (
        "The model will take only text, though its projector lies beside it. To load that, "
        "add {flag}; or add --no-mmproj to hide this."
    ),
    Warn.FORCED: _forced,
    Warn.NO_PLAN: _no_plan,
    Warn.LIMITS_NEED_A_PLAN: "With no plan, the server is not held to {names}.",
    Warn.FLAGS_LEFT_OUT: "Left out, since {program} has no such flag: {flags}.",
    Warn.UNSET_VARIABLES: "Run {program} without {names} in its environment.",
    Warn.SET_VARIABLE: "Run the server with {name} set to {value}.",
    Warn.SET_TOKEN: "Run the server with {name} set to the preset's hf-token.",
    # The user's settings
    Warn.MIXED_CACHE_TYPES: (
        "With K as {type_k} and V as {type_v}, most builds run attention on the CPU, several "
        "times slower. Give both one of {supported}."
    ),
    Warn.VULKAN_ATTENTION_LIMIT: (
        "Without flash attention, Vulkan runs attention on the CPU past {tokens:,} tokens, many "
        "times slower. Use -fa on, or a smaller -ub or -c."
    ),
    Warn.QUANTIZED_CACHE_QUALITY: "This model is known to lose quality with a quantized KV cache.",
    Warn.PAST_TRAINED_CONTEXT: (
        "The context is past the {tokens:,} tokens that the model was trained on. "
        "The rest takes memory, and one conversation can use it only with RoPE scaling."
    ),
    Warn.SHORT_SLOTS: "Each slot gets only {tokens:,} tokens. Add -kvu to share them, or set -c.",
    Warn.UBATCH_ABOVE_BATCH: (
        "-ub {ubatch} is above -b {batch}, so llama-server lowers it to {batch}. "
        "Give -b {ubatch}, or leave -b out."
    ),
    Warn.INPUT_ABOVE_UBATCH: (
        "An input to embed or rerank must fit in one micro-batch. The server announces "
        "{announced:,} tokens and will refuse more than {ubatch:,}; -ub and -b raise that."
    ),
    Warn.THREAD_FOR_EVERY_CPU: _thread_for_every_cpu,
    Warn.TOO_MANY_THREADS: _too_many_threads,
    Warn.MLOCK_LIMIT: (
        "mlock cannot lock {size_bytes} of weights: the MEMLOCK limit is {limit_bytes}. "
        "Raise it with `ulimit -l`, systemd's LimitMEMLOCK or Docker's --ulimit memlock=-1."
    ),
    Warn.CACHE_RAM_TOO_LARGE: _cache_ram_too_large,
    Warn.DRAFT_LOSES_LOGPROBS: f"{LOST_LOGPROBS}. If you need them, give --spec-type none.",
    Warn.TOO_MANY_CHECKPOINTS: (
        "--ctx-checkpoints {count} could take {size_bytes}, so the server may run out of RAM in "
        "long conversations. The plan counts on {planned}: to be safe, leave the flag out."
    ),
    Warn.NO_MARGIN: (
        "This fits only with no margin, so another program that takes memory could end the "
        "server. `llamafit check` with this model and its flags tries it."
    ),
    Warn.MAY_FAIL_LATER: _may_fail_later,
    Warn.WOULD_FAIL_LATER: _would_fail_later,
    # The machine
    Warn.NO_SERVER: _no_server,
    Warn.CPU_ONLY_BUILD: _cpu_only_build,
    Warn.RESERVED_BY_OTHERS: "Other llamafit servers may still take {size_bytes} of {name}.",
    Warn.SLOW_IGPU: (
        "{name} ({description}) is a small iGPU, and is often slower than the CPU. "
        "Compare it with --device none."
    ),
    Warn.GPU_LEFT_OUT: "{name} is left out: only {free_bytes} of it is free.",
    Warn.CARDS_HIDDEN: (
        "With -v or -lv 4 the server opens every card, and there is no room on {names}. That is "
        "hidden from it, so its log and its command number the other cards anew."
    ),
    Warn.LOG_OPENS_FULL_CARD: (
        "With -v or -lv 4 the server opens every card, and there is no room on {names}. Give "
        "-lv 3, or start it with `llamafit serve`, which hides such a card."
    ),
    Warn.LIMIT_ABOVE_FREE: "{option} allows more than is free: {name} has {free_bytes} now.",
    Warn.EXPERTS_ON_DISK: (
        "{size_bytes} of experts do not fit in RAM and will be read from disk as they are needed. "
        "Expect it to be slow."
    ),
    Warn.NUMA: (
        "This machine has {nodes} NUMA nodes, and a core reads weights on another node slowly. "
        "Try --numa distribute, or keep to one node with numactl."
    ),
    **HINTS,
    **REREADING,
    # The probe
    Warn.UNCONFIRMED: _unconfirmed,
    Warn.BUILD_CANNOT_PROBE: "This llama-server is too old to confirm the sizes. Update it.",
    Warn.NOT_DOWNLOADED: "llama-server can confirm the sizes only after the download.",
    Warn.PROBE_FAILED: "The probe {error}.",
    Warn.PROBE_REFUSED: "Starting though {error}",
    Warn.PROBES_DID_NOT_SETTLE: "{count} probes did not settle on a plan.",
    Warn.UNKNOWN_ARCHITECTURE: _unknown_architecture,
    Warn.WIDER_MARGIN: "The margin is widened to up to {margin_bytes}.",
    Warn.GPU_TOO_FULL_TO_PROBE: "llama-server cannot confirm the sizes while {name} is full.",
    Warn.MISPLACED_WEIGHTS: (
        "llama-server puts {size_bytes} of weights elsewhere than planned, so the plan counts "
        "them in both places and may be much slower than estimated. Add -lv 4 to see where they go."
    ),
    # The hub
    Warn.ONLY_CACHED_FILES: "Only cached files are listed: {error}",
    Warn.QUANT_LEFT_OUT: "Left out: {error}",
    # Several models
    Warn.FOR_SOME_MODELS: _for_some_models,
    Warn.FORCED_MODELS: (
        "By --force, {names} may be loaded with no plan. "
        "The router can then run out of memory, or hang."
    ),
    Warn.MODEL_WITHOUT_PLAN: "{name} is served with no plan, and no memory is kept for it: {why}.",
    Warn.FITS_ONLY_ALONE: (
        "{names} may run out of memory beside another model. --models-max 1 rules that out."
    ),
    Warn.NESTED_MODELS_LEFT_OUT: (
        "Not served: {names}. The router looks only one folder deep, and models from deeper "
        "folders would slow the others down here. To serve one all the same, name it in a preset."
    ),
    Warn.MODELS_EVICT_EACH_OTHER: (
        "With --models-max {count}, requests for {names} will unload a chat model. To keep both "
        "loaded, serve a folder or a preset with only the models that you need. Or, if you use "
        "llama-swap: {command}"
    ),
    Warn.SLOWED_BY_MODELS_MAX: (
        "So that any {count} models fit at once, {names} must run partly from RAM, which is slow. "
        "Lower --models-max, or serve a folder or a preset with only the models that you need."
    ),
    Warn.MEMORY_MARGIN_TOO_SMALL: (
        "The router may load {names} together, which could outgrow {pool} by {size_bytes}: "
        "--models-memory-margin counts only what they take of a card at the start. Raise it, or "
        "lower --models-max."
    ),
    Warn.CACHED_WITHOUT_PLAN: (
        "The router also lists its cache, and there is no plan for {names}. "
        "Start it with LLAMA_CACHE set to an empty folder."
    ),
    Warn.CONFIG_LEAVES_OUT: "The config leaves out {flags}.",
    Warn.RENAMED_IN_PRESET: _renamed_in_preset,
    Warn.RENAMED_IN_LLAMA_SWAP: "llama-swap cannot hold the name {name}, so it is {new_name}.",
    # `check` and `tune`
    Warn.REQUEST_REFUSED: "{stage} got HTTP {status}: {reply:.160}",
    Warn.BUSY_MACHINE: (
        "Other programs are using {percent:.0f}% of {name}. What is timed meanwhile is not saved. "
        "Tune again when the machine is idle."
    ),
    Warn.SINGLE_RUN: "What was timed only once is not saved. Give it more --minutes.",
    Warn.UNSTEADY_RUNS: (
        "Runs of the same turn were over {percent:.0f}% apart, so their times are not saved. "
        "Tune again when the machine is idle and cool."
    ),
    Warn.PAGING_HIDES_SPEEDS: (
        "The machine's speeds cannot be measured with a plan that reads experts from disk."
    ),
    Warn.DRAFT_HIDES_SPEEDS: "The machine's speeds cannot be measured with a plan that drafts.",
    Warn.IMPOSSIBLE_SPEEDS: (
        "No hardware is as slow as these times, so its speeds are not saved. "
        "Tune again when the machine is idle."
    ),
    Warn.MODEL_TOO_SMALL: (
        "So small a model says little about the machine's speeds, so those are not saved. "
        "Tune a model with {least_bytes} or more of active weights."
    ),
    Warn.TUNED_FLAGS_DO_NOT_FIT: (
        "`llamafit tune` chose {flags}, for which this plan has no room. It is left out."
    ),
    Warn.TUNED_FOR_ANOTHER_TURN: (
        "`llamafit tune` chose {flags} for another turn, and this one should be slower with it. "
        "It is left out."
    ),
    # The profile
    Warn.PROFILE_CORRUPT: (
        "The profile {path} is corrupt, so it is ignored. `llamafit tune --forget` removes it."
    ),
    Warn.PROFILE_NEWER: "The profile {path} is from a newer llamafit, so it is ignored.",
    Warn.PROFILE_UNREADABLE: "The profile {path} cannot be read ({error}), so it is ignored.",
    Warn.PROFILE_REPLACED: "The profile was corrupt. It is now {path}, beside a new one.",
    Warn.NOT_SAVED_NO_HOME: "Nothing was kept: there is no home folder. Set XDG_STATE_HOME.",
    Warn.NOT_SAVED_NEWER: (
        "Nothing was kept: the profile {path} is from a newer llamafit. Upgrade, or remove it "
        "with `llamafit tune --forget`."
    ),
    Warn.NOT_SAVED_UNWRITABLE: "Nothing was kept: the profile {path} cannot be written ({error}).",
}
