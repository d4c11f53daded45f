#!/usr/bin/env python3
"""Start a real llama-server through a launcher, work it hard, and report whether memory held.

Each case in cases.toml names a machine, a model, the user's flags and a workload. The same case
runs on stock llama-server (its own --fit) and on `llamafit serve`. See README.md.
"""

import argparse
import base64
import contextlib
import io
import json
import os
import re
import resource
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
import urllib.error
import urllib.request
import wave
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
LAB = Path(os.environ.get("LLAMAFIT_LAB") or Path.home() / ".cache/llamafit-lab")
MIB = 1 << 20
DOES_NOT_FIT = 3  # llamafit's exit status for a refusal
TIMEOUT_S = 240
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# The name and the kind of a card, and of an iGPU.
RADEONS = {
    "debian-rocm": [("AMD Radeon RX 7900 XTX", "gfx1100"), ("Radeon 8060S Graphics", "gfx1151")],
    "debian-vulkan": [
        ("AMD Radeon RX 7900 XTX (RADV NAVI31)", "vulkan"),
        ("Radeon 8060S Graphics (RADV GFX1151)", "vulkan"),
    ],
}


@dataclass
class Case:
    name: str
    model: str
    flags: str = ""
    gpus: list[str] = field(default_factory=list)
    build: str = "cuda-7880"
    build_number: int = 0  # that the build claims, to stand for a later one; 0 is its own
    has: list[str] = field(default_factory=list)  # words that llamafit must add to the command
    workload: str = "fill"  # or reply, chats, shift, embed, burst, image, reuse, none
    mapped: bool = True  # keeps the weights mapped, since copying gigabytes is slow here
    ram_mib: int = 0  # host memory allowed, integrated cards included; 0 is the machine's own
    max_host_mib: int = 0  # weights and KV cache allowed off the cards; 0 is unchecked
    max_idle_mib: int = 0  # VRAM a card may leave unused at its peak; 0 is unchecked
    refuse: bool = False  # no plan exists, so the right answer is a refusal
    min_context: int = 0
    min_ubatch: int = 0
    min_pinned_mib: int = 0  # host memory from which a card can upload directly
    clients: int = 1  # contexts filled at once
    chats: int = 6
    turns: int = 3
    turn_tokens: int = 600


@dataclass
class Result:
    outcome: str = "no start"
    ready_s: float = 0
    context: int = 0
    ubatch: int = 0
    pinned_mib: int = 0
    host_mib: int = 0  # weights and KV cache that are not on a card
    planned_mib: list[int] = field(default_factory=list)  # on each card, without the driver's own
    peak_mib: list[int] = field(default_factory=list)  # likewise
    least_free_mib: list[int] = field(default_factory=list)
    peak_ram_mib: int = 0
    missing: list[str] = field(default_factory=list)  # of the case's `has`
    reused: float | None = None  # share of follow-up prompts served from cache


class Watchdog(threading.Thread):
    """Stands in for the kernel's out-of-memory killer."""

    def __init__(self, process: subprocess.Popen[bytes], case: Case, ledger: Path) -> None:
        super().__init__(daemon=True)
        self.process, self.limit, self.ledger = process, case.ram_mib, ledger
        self.shares_ram = any("integrated" in gpu for gpu in case.gpus)
        self.peak, self.killed = 0, False

    def used_mib(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        used = sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))) * 1024
        if self.shares_ram:
            used += sum(c["current"]["total"] for c in json.loads(self.ledger.read_text())["cards"])
        return used // MIB

    def run(self) -> None:
        while self.process.poll() is None:
            # The process may have just ended, or the ledger may not be written yet.
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                self.peak = max(self.peak, self.used_mib())
            if self.limit and self.peak > self.limit:
                self.killed = True
                self.process.kill()
            time.sleep(0.01)


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with HTTP.open(request, timeout=TIMEOUT_S) as reply:
        return json.load(reply)


def complete(url: str, prompt: list[int] | list[list[int]], reply_tokens: int = 1) -> Any:
    body = {"prompt": prompt, "n_predict": reply_tokens, "ignore_eos": True}
    return call(f"{url}/completion", body)


def tokens(seed: int, count: int) -> list[int]:
    return [40 + (seed + i * (seed % 7 + 1) + i * i // 97) % 200 for i in range(count)]


def chats(url: str, case: Case) -> float:
    """Hold long conversations in pairs that take turns; return the share of history reused."""
    reused = reusable = 0
    for first in range(0, case.chats, 2):
        histories: dict[int, list[int]] = {first: [], first + 1: []}
        for turn in range(case.turns):
            for chat, history in histories.items():
                del history[-2:]  # chat templates rewrite the end of the last turn
                reusable += len(history)
                history += tokens(chat * 13 + turn * 101, case.turn_tokens)
                timings = complete(url, history)["timings"]
                reused += len(history) - timings["prompt_n"]
    return round(reused / reusable, 2)


def work(url: str, case: Case, result: Result) -> None:
    full = result.context - 16
    match case.workload:
        case "fill":
            complete(url, [tokens(i, full) for i in range(case.clients)])
        case "chats":
            result.reused = chats(url, case)
            for seed in (2, 3, 4):  # the largest states that the prompt cache can be handed
                complete(url, tokens(seed, full))
        case "reply":  # a draft's graphs are built only while it generates
            complete(url, [tokens(i, 600) for i in range(case.clients)], reply_tokens=24)
            complete(url, tokens(9, full - 32), reply_tokens=24)
        case "shift":  # generate past the end of the context
            complete(url, tokens(1, full), reply_tokens=40)
        case "embed":
            call(f"{url}/v1/embeddings", {"input": [tokens(1, min(full, 2000))]})
        case "burst":  # many short requests in one batch
            complete(url, [tokens(i, 20) for i in range(case.clients)], reply_tokens=4)
        case "image":  # then a full context, whose buffers come on top
            show_media(url)
            complete(url, tokens(1, full), reply_tokens=8)
        case "reuse":  # a request that has the cache shifted, whatever the server's flags
            first, middle, last = (tokens(seed, 60) for seed in (1, 2, 3))
            for prompt in (first + middle + last, first + last + [50, 51]):
                body = {"prompt": prompt, "n_predict": 1, "n_cache_reuse": 32, "id_slot": 0}
                call(f"{url}/completion", body)
            complete(url, tokens(9, full))


def show_media(url: str) -> None:
    """Send images of the most tokens that Qwen and Gemma 4 take, and ten minutes of sound."""
    parts = []
    modalities = call(f"{url}/props")["modalities"]
    for width, height in [(2048, 2048), (1920, 1344)] if modalities["vision"] else []:
        pixels = base64.b64encode(b"P5 %d %d 255\n" % (width, height) + bytes(width * height))
        image = {"url": f"data:image/pgm;base64,{pixels.decode()}"}
        parts.append({"type": "image_url", "image_url": image})
    if modalities["audio"]:
        file = io.BytesIO()
        with wave.open(file, "wb") as recording:
            recording.setparams((1, 2, 16000, 0, "NONE", ""))
            recording.writeframes(bytes(2 * 16000 * 600))
        audio = {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}
        parts.append({"type": "input_audio", "input_audio": audio})
    for part in parts:
        chat = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
        call(f"{url}/v1/chat/completions", chat)


def command(case: Case, launcher: str | None, model: Path, port: int, ledger: Path) -> list[str]:
    flags = shlex.split(case.flags.format(zoo=model.parent))
    flags += ["--host", "127.0.0.1", "--port", str(port)]
    if case.build.startswith("debian"):
        flags += ["-lv", "4"]  # late builds log their buffers only at this level
    if launcher is None:
        words = ["llama-server", "-m", str(model), *flags]
    else:
        budget = ["--ram", f"{case.ram_mib}MiB"] if case.ram_mib else []
        words = [*shlex.split(launcher), "serve", str(model), *flags, *budget, "--json"]
    if not case.gpus:
        return words
    cards = [word for gpu in case.gpus for word in ("--gpu", gpu)]
    return [str(HERE / "simgpu/simgpu"), *cards, "--ledger", str(ledger), "--", *words]


def wait_until_ready(process: subprocess.Popen[bytes], url: str) -> bool:
    deadline = time.monotonic() + TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        try:
            call(f"{url}/health")
            return True
        except OSError:
            time.sleep(0.02)
    return False


def logged_mib(log: str, buffers: str) -> float:
    return sum(map(float, re.findall(rf"{buffers} buffer size = +([\d.]+)", log)))


def printed_plan(log: str) -> Any:
    """The JSON that llamafit printed before it became the server, or None."""
    start = re.search(r'^\{\s*"schema"', log, re.MULTILINE)
    return json.JSONDecoder().raw_decode(log, start.start())[0] if start else None


def planned_mib(plan: Any, gpus: list[str]) -> list[int]:
    sizes = [0] * len(gpus)
    order = sorted(range(len(gpus)), key=lambda index: "fastest" not in gpus[index])
    for pool in plan["pools"]:
        for item in pool["items"]:
            if item["place"] != "host" and item["kind"] != "driver":
                sizes[order[int(re.sub(r"\D", "", item["place"]))]] += item["bytes"]
    return [size // MIB for size in sizes]


def run(case: Case, launcher: str | None, zoo: Path, folder: Path) -> Result:
    stem = f"{case.name}.{'llamafit' if launcher else 'stock'}"
    log_path, ledger = folder / f"{stem}.log", folder / f"{stem}.json"
    model = zoo / f"{case.model}.gguf"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    programs = LAB / case.build / "bin"
    env = os.environ | {
        "PATH": f"{programs}:{os.environ['PATH']}",
        "GGML_NO_BACKTRACE": "1",
        "XDG_CACHE_HOME": str(folder / "cache"),
        "XDG_STATE_HOME": str(folder / "state"),
        "SIMGPU_CACHE": str(LAB / "simgpu"),
    }
    if case.build_number:
        (folder / stem).mkdir(exist_ok=True)
        shutil.copy(HERE / "later-build", folder / stem / "llama-server")
        env["PATH"] = f"{folder / stem}:{env['PATH']}"
        env["LAB_SERVER"] = str(programs / "llama-server")
        env["LAB_BUILD_NUMBER"] = str(case.build_number)
    if case.mapped and case.gpus:
        is_late = case.build.startswith("debian")
        env |= {"LLAMA_ARG_LOAD_MODE": "mmap"} if is_late else {"LLAMA_ARG_MMAP": "1"}
    result, started = Result(), time.monotonic()
    with log_path.open("wb") as log_file:
        words = command(case, launcher, model, port, ledger)
        process = subprocess.Popen(
            words, stdout=log_file, stderr=log_file, env=env, start_new_session=True
        )
    watchdog = Watchdog(process, case, ledger)
    watchdog.start()
    try:
        if wait_until_ready(process, url):
            result.ready_s = round(time.monotonic() - started, 1)
            result.outcome = "died"
            result.context = call(f"{url}/props")["default_generation_settings"]["n_ctx"]
            work(url, case, result)
            result.outcome = "held"
        elif process.poll() == DOES_NOT_FIT:
            result.outcome = "refused"
    except TimeoutError:
        result.outcome = "timed out"
    except urllib.error.HTTPError as error:
        result.outcome = f"HTTP {error.code}"
    except OSError:
        pass  # the server went away mid-request, and the outcome already says so
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    result.peak_ram_mib = watchdog.peak
    if watchdog.killed:
        result.outcome = "out of RAM"
    if case.gpus and result.ready_s:
        counted = json.loads(ledger.read_text())
        cards, result.pinned_mib = counted["cards"], counted["pinned_host"]["peak"] // MIB
        result.least_free_mib = [card["min_free"] // MIB for card in cards]
        peaks = [card["peak"] for card in cards]
        result.peak_mib = [(p["total"] - p["context"] - p["cublas"]) // MIB for p in peaks]
        if result.outcome == "held" and any(card["failures"] for card in cards):
            result.outcome = "degraded"  # an allocation failed and the server did without
        log = log_path.read_text(errors="replace")
        if plan := printed_plan(log):
            result.planned_mib = planned_mib(plan, case.gpus)
            result.missing = [word for word in case.has if word not in plan["argv"]]
        result.ubatch = int((re.findall(r"n_ubatch += (\d+)", log) or [0])[-1])
        off_card = model.stat().st_size / MIB - logged_mib(log, r"(?:CUDA|ROCm|Vulkan)\d+ +model")
        result.host_mib = round(max(off_card, 0) + logged_mib(log, "CPU +KV"))
    return result


def shortfalls(case: Case, ours: Result, stock: Result | None) -> list[str]:
    wanted = "refused" if case.refuse else "held"
    if ours.outcome != wanted:
        return [f"{ours.outcome}, not {wanted}"]
    found = [f"the command lacks {word}" for word in ours.missing]
    if ours.context < case.min_context:
        found.append(f"context {ours.context} is under {case.min_context}")
    if ours.ubatch < case.min_ubatch:
        found.append(f"-ub {ours.ubatch} is under {case.min_ubatch}")
    if ours.pinned_mib < case.min_pinned_mib:
        found.append("the host's weights are not pinned")
    if case.max_host_mib and ours.host_mib > case.max_host_mib:
        found.append(f"{ours.host_mib} MiB on the host, where {case.max_host_mib} is enough")
    if case.max_idle_mib and max(ours.least_free_mib) > case.max_idle_mib:
        found.append(f"{max(ours.least_free_mib)} MiB of a card idle while weights are on the host")
    if ours.reused is not None and ours.reused < 0.6:
        found.append(f"only {ours.reused:.0%} of the history was reused")
    comparable = stock and stock.outcome == "held" and ours.context <= stock.context
    if stock and comparable and ours.ubatch <= stock.ubatch and ours.host_mib > stock.host_mib:
        found.append(f"{ours.host_mib} MiB on the host against stock's {stock.host_mib}")
    return found


def on_build(case: Case, build: str) -> Case:
    """On a build for another backend, each CUDA card becomes a Radeon of its size."""
    if build not in RADEONS:
        return replace(case, build=build)
    gpus = []
    for gpu in case.gpus:
        _, size, kind, *options = gpu.split(":")
        if kind[0].isdigit():
            name, kind = RADEONS[build]["integrated" in options]
            gpu = ":".join([name, size, kind, *options])
        gpus.append(gpu)
    return replace(case, build=build, gpus=gpus)


def show(name: str, who: str, result: Result) -> None:
    figures = " ".join(f"{k}={v}" for k, v in asdict(result).items() if v and k != "outcome")
    print(f"{name:<28} {who:<10}{result.outcome:<12}{figures}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: every case")
    parser.add_argument("--llamafit", default="llamafit", help="the command under test")
    parser.add_argument("--only", choices=["stock", "llamafit"], help="run one side")
    parser.add_argument("--cases", type=Path, default=HERE / "cases.toml")
    parser.add_argument("--build", help="run every case on this build, such as debian")
    parser.add_argument("--zoo", type=Path, default=LAB / "zoo")
    args = parser.parse_args()
    table = tomllib.loads(args.cases.read_text())
    if unknown := set(args.names) - set(table):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    folder = Path(tempfile.mkdtemp(prefix="gauntlet-"))
    print(f"logs in {folder}")

    failed, names = [], args.names or list(table)
    for name in names:
        case, stock = Case(name, **table[name]), None
        case = on_build(case, args.build or case.build)
        if args.only != "llamafit" and not case.refuse:
            stock = run(case, None, args.zoo, folder)
            show(name, "stock", stock)
        if args.only != "stock":
            ours = run(case, args.llamafit, args.zoo, folder)
            show(name, "llamafit", ours)
            if found := shortfalls(case, ours, stock):
                failed.append(name)
                print(f"{'':<29}FALLS SHORT: {'; '.join(found)}")
    if args.only != "stock":
        print(f"{len(names) - len(failed)} of {len(names)} cases hold", *failed, sep="; ")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
