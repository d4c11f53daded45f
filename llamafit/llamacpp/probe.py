"""The probe: runs llama-server until it prints its buffer sizes, before it allocates them."""

import logging
import math
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from llamafit import storage
from llamafit.errors import InputError
from llamafit.llamacpp import process
from llamafit.llamacpp.arguments import Argument
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.build import Server, how_it_ended
from llamafit.llamacpp.probe_result import ProbeError, ProbeResult, ProbeRow
from llamafit.llamacpp.settings import BY_FLAG
from llamafit.units import MIB

LIMIT_S = 30.0

log = logging.getLogger(__name__)

_ROW = re.compile(r"\|\s+- (\S+).*?(\d+) = +(\d+) \+ +(\d+) \+ +(\d+)(\)?)[^|]*\|\s*$")
_NO_FLASH = re.compile("Flash Attention (was auto|not supported), set to disabled")
_CUDA_OPTIONS = re.compile(r"\bCUDA : (.*?)(?:\| \w+ : |$)")
_OUTPUT_LIMIT = re.compile(r"llama_context: n_outputs_max +=")
_LAYERS = re.compile(r"offloaded \d+/(\d{1,4}) layers")
_NO_ROW_SPLIT = re.compile(r"device (\S+) does not support split buffers")
_CANNOT_LOAD = re.compile(r"error loading model: (.*)")
_BAD_ARGUMENT = re.compile(r"error while handling argument .*|invalid argument: (.*)")
_GAVE_UP = re.compile(
    r"failed to fit params|fitting params to free memory took|error while trying to fit"
)
_PROJECTOR = re.compile(r"\[mtmd\] adding ([\d.]+) MiB to fit_params_target for device (\S+)")
_MODEL_STARTS = re.compile("getting device memory data for initial parameters")
_DRAFT_STARTS = re.compile("getting device memory data for the extra model")
_ALL_MEASURED = re.compile("projected (memory use|to use)")
_KEPT = (
    _ROW,
    _NO_FLASH,
    _CUDA_OPTIONS,
    _OUTPUT_LIMIT,
    _LAYERS,
    _PROJECTOR,
    _MODEL_STARTS,
    _DRAFT_STARTS,
)
# A fast filter, so that the slow patterns run on few lines.
_MAY_BE_KEPT = re.compile(r"MiB|\||Flash Attention|n_outputs_max|offloaded|getting device")


class Addons(NamedTuple):
    """What the probe measures beside the model."""

    projector_path: str | None = None
    draft_path: str | None = None
    has_draft: bool = False  # that file, or MTP. Its table takes as long again


NO_ADDONS = Addons()


class RefusedError(InputError):
    """The build refuses the model or a flag, so no other plan would help."""


def measure(
    server: Server,
    shards: Sequence[str],
    arguments: Iterable[Argument],
    devices: Sequence[object],
    addons: Addons = NO_ADDONS,
) -> ProbeResult:
    """Runs the probe, or reads its cached result.

    `devices` is only part of the cache key, since buffer sizes depend on the hardware."""
    probed = [a for a in arguments if a.row and a.row.probed and a.words]
    # Earlier builds have only the variable of --mmproj-device, which the probe inherits.
    probed = [a for a in probed if not a.variable or server.capabilities.has(a.words[0])]
    probed_flags = [word for argument in probed for word in argument.words]
    files = [storage.file_stamp(shard) for shard in shards]
    for flag, path in (("--mmproj", addons.projector_path), ("-md", addons.draft_path)):
        if path:
            probed_flags += [flag, path]
            files.append(storage.file_stamp(path))
    ggml_variables = sorted(
        item for item in server.environment.items() if item[0].startswith("GGML_")
    )
    key = (
        "probe",
        [pattern.pattern for pattern in _KEPT],
        server.stamp,
        files,
        probed_flags,
        addons.has_draft,
        devices,
        ggml_variables,
    )
    text = storage.read_cache(*key)
    command = shlex.join([*server.program, "-m", shards[0], *probed_flags])
    log.debug("probe%s: %s", "" if text is None else " (cached)", command)
    if text is None:
        text = _run(server, shards[0], probed_flags, addons.has_draft)
        storage.write_cache(text, *key)
    for line in text.splitlines():
        log.debug("  %s", line)
    return parse(text)


def _run(server: Server, model_path: str, probed_flags: list[str], has_draft: bool) -> str:
    """Runs the server and returns the relevant log lines. Raises if it prints no memory table."""
    build = server.capabilities
    argv = [*server.program, "-m", model_path, *probed_flags, "--fit", "on", "-v"]
    argv += ["--host", "127.0.0.1", "--port", "0"]
    # Without mmap, a load that starts before the server is killed reads almost nothing.
    argv += ["--no-mmap"] if build.has("--no-mmap") else ["--load-mode", "none"]
    if build.has("--offline"):
        argv.append("--offline")
    if build.reads_config_file:  # config.ini may name a log file
        argv += ["--log-file", os.devnull]
    if build.has("--no-log-jsonl"):  # config.ini may ask for JSON logs
        argv.append("--no-log-jsonl")
    in_table = False

    def is_done(line: str) -> bool:
        nonlocal in_table
        was_in_table, in_table = in_table, bool(_ROW.search(line))
        if was_in_table and not in_table and not has_draft:
            return True
        return bool(_ALL_MEASURED.search(line) or _GAVE_UP.search(line))

    output = process.run(argv, server.environment, LIMIT_S, is_done)
    lines = output.text.splitlines()
    kept = "\n".join(
        line
        for line in lines
        if _MAY_BE_KEPT.search(line) and any(pattern.search(line) for pattern in _KEPT)
    )
    result = parse(kept)
    if not result.flash or HOST in result.rows:
        return kept
    if refusal := _NO_ROW_SPLIT.search(output.text):
        raise RefusedError(
            f"this llama-server has no -sm row for {refusal[1]}. Use -sm tensor or -sm layer."
        )
    if refusal := _CANNOT_LOAD.search(output.text):
        raise RefusedError(
            f"this llama-server cannot load {model_path}: {refusal[1][:300].rstrip('.')}. "
            "If the model is newer than the build, update llama.cpp."
        )
    if refusal := _BAD_ARGUMENT.search(output.text):
        setting = BY_FLAG.get(refusal[1])
        since = f" Build {setting.since} has it." if setting and setting.since else ""
        raise RefusedError(
            f"this llama-server refuses a flag: {refusal[0][:300].rstrip('.')}. "
            f"See its --help.{since}"
        )
    errors = [line for line in lines if re.search(r"error|failed|assert", line, re.IGNORECASE)]
    how = how_it_ended(output) if output.timed_out or output.status else "printed no table"
    raise ProbeError(f"{how}: {errors[0].strip()[:200]}" if errors else how)


def parse(text: str) -> ProbeResult:
    """Reads the model's table, and a draft's, which some builds log before it and some after."""
    before, *after = _MODEL_STARTS.split(text, maxsplit=1)
    draft_log, model_log = (before, after[0]) if after else ("", before)
    if _DRAFT_STARTS.search(model_log):
        model_log, draft_log, *_ = _DRAFT_STARTS.split(model_log)
    layers = _LAYERS.search(model_log)
    projector_bytes = {
        HOST if device == "CPU" else device: math.ceil(float(mib) * MIB)
        for mib, device in _PROJECTOR.findall(text)
    }
    return ProbeResult(
        rows=_table(model_log),
        flash=not _NO_FLASH.search(model_log),
        capabilities=_capabilities(text),
        layer_count=int(layers[1]) if layers else None,
        draft_rows=_table(draft_log),
        projector_bytes=projector_bytes,
    )


def _table(text: str) -> dict[str, ProbeRow]:
    rows: dict[str, ProbeRow] = {}
    for line in text.splitlines():
        if match := _ROW.search(line):
            place = match[1] if match[6] else HOST  # only a device's row has a total around it
            sizes = (int(mib) * MIB for mib in match.group(3, 4, 5))
            earlier = rows.get(place, (0, 0, 0))
            rows[place] = ProbeRow(*(a + b for a, b in zip(earlier, sizes, strict=True)))
    return rows


def _capabilities(text: str) -> dict[str, Any]:
    """The fields of `Capabilities` that the log reveals."""
    found: dict[str, Any] = {}
    if _OUTPUT_LIMIT.search(text):  # the f16 mask was added a few days before that log line
        found |= {"reserves_only_sampled_logits": True, "has_f16_mask": True}
    if options := _CUDA_OPTIONS.search(text):
        found["forces_cublas"] = "FORCE_CUBLAS = 1" in options[1]
        if listed := re.search(r"ARCHS = (\d+(?:,\d+)*)", options[1]):
            numbers = map(int, listed[1].split(","))  # 860 is 8.6
            found["cuda_architectures"] = tuple(divmod(number // 10, 10) for number in numbers)
    return found
