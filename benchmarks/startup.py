"""What llamafit costs at each start, as ratios taken in one run: python -m benchmarks.startup"""

import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from dataclasses import replace
from pathlib import Path

from tests import support
from tests.lab.hollow import archs
from tests.lab.hollow.blocks import Dims
from tests.lab.hollow.vocab import Vocab

ROUNDS = 7
BIG_CARD = "RTX 4090:24564:8.9"
EIGHT_CARDS = [f"Card:{gib * 1024}:8.9" for gib in (96, 80, 48, 48, 32, 24, 24, 16)]
# The child's own peak: a process that forks hands its own to the child as a floor.
PEAK = """
import atexit, sys
from llamafit.cli import main
lines = lambda: [line for line in open("/proc/self/status") if line.startswith("VmHWM")]
atexit.register(lambda: print(lines()[0].split()[1], file=sys.stderr))
main()
"""


def simulated(cards):
    """The environment of these cards, so that the simulator's own start is in no timing."""
    dump = subprocess.run([*support.on_cards(*cards), "env", "-0"], capture_output=True, text=True)
    variables = dict(entry.split("=", 1) for entry in dump.stdout.split("\0") if entry)
    return variables | {"LLAMAFIT_SERVER": support.server("cuda-7880")}


def uncached():
    return os.environ | {"XDG_CACHE_HOME": os.devnull}


def to_exit(argv, cards):
    """With no cards it is a first run, which walks the whole header."""
    environment = simulated(cards) if cards else uncached()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return lambda: subprocess.run(argv, env=environment, check=True, **quiet)


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def medians(*timers, rounds=ROUNDS):
    """Taking turns, after a first run of each that fills the caches."""
    table = [[timer() for timer in timers] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*table, strict=True)]


def show(label, ours_s, theirs_s):
    print(f"{label:<52}{ours_s:6.2f} s /{theirs_s:6.2f} s ={ours_s / theirs_s:5.2f}", flush=True)


def ratio(label, ours, theirs):
    show(label, *medians(lambda: seconds(ours), lambda: seconds(theirs)))


def explain(path, *flags):
    return [*support.LLAMAFIT, "explain", path, *flags]


def fit_params(build, name, *flags):
    return [str(support.LAB / build / "bin/llama-fit-params"), "-m", support.zoo(name), *flags]


def time_explain():
    small, moe = support.zoo("llama-3.1-8b"), support.zoo("qwen3-30b-a3b")
    one_card = to_exit(explain(small), [BIG_CARD])
    fit_print = to_exit(fit_params("cpu-9222", "llama-3.1-8b", "--fit-print", "on"), [])
    ratio("explain llama-3.1-8b / one --fit-print", one_card, fit_print)
    search = to_exit(fit_params("cuda-7880", "qwen3-30b-a3b"), [support.RTX_3060])
    ratio(
        "explain qwen3-30b-a3b / the fit search",
        to_exit(explain(moe), [support.RTX_3060]),
        search,
    )
    eight = to_exit(explain(support.zoo("deepseek-v3"), "--ram", "256G"), EIGHT_CARDS)
    ratio("deepseek-v3 on eight cards / llama-3.1-8b on one", eight, one_card)


def time_serve(folder):
    print("Weights stay mapped on both sides. Where llamafit pins them, a real start is slower.")
    server = support.server("debian")

    def ready_s(argv, cards):
        mapped = {"LLAMAFIT_SERVER": server, "LLAMA_ARG_LOAD_MODE": "mmap"}
        environment, start = simulated(cards) | mapped, time.perf_counter()
        with support.serving(argv, folder, env=environment) as served:
            return time.perf_counter() - start if served.started() else float("inf")

    ratios = []
    for name, case in tomllib.loads((support.ROOT / "tests/lab/cases.toml").read_text()).items():
        if case.get("refuse") or not case.get("gpus"):
            continue
        words = [
            "-m",
            support.zoo(case["model"]),
            *shlex.split(case.get("flags", "").format(zoo=support.ZOO)),
        ]
        ram = ["--ram", f"{case['ram_mib']}M"] if "ram_mib" in case else []
        commands = [*support.LLAMAFIT, "serve", *words, *ram], [server, *words]
        ours_s, stock_s = medians(
            *(lambda c=c, g=case["gpus"]: ready_s(c, g) for c in commands), rounds=3
        )
        if stock_s != float("inf"):
            ratios.append(ours_s / stock_s)
            show(f"  {name}", ours_s, stock_s)
    print(f"serve to /health / stock, median of {len(ratios)}: {statistics.median(ratios):.2f}")


def peak_mib(path, *flags):
    argv = [sys.executable, "-c", PEAK, "explain", str(path), *flags]
    result = subprocess.run(argv, env=uncached(), capture_output=True, text=True)
    return int(result.stderr.split()[-1]) / 1024


def measure_memory():
    models = [
        path
        for path in support.ZOO.glob("*.gguf")
        if "lora" not in path.name and "mmproj" not in path.name
    ]
    peak, name = max((peak_mib(m, "--gpu", "24G,12G", "--ram", "512G"), m.stem) for m in models)
    print(f"peak memory, largest of the zoo ({name}): {peak:.0f} MiB")


def measure_growth(folder):
    vocab, dims = (
        Vocab("gpt2", 128_256, 280_147, "llama-bpe"),
        Dims(32, 4096, 14336, 32, 8, 128, 131072),
    )
    larger = replace(vocab, size=10 * vocab.size, merges=10 * vocab.merges)
    shapes = {
        "usual": (vocab, dims),
        "tensors": (vocab, replace(dims, layers=320)),
        "vocabulary": (larger, dims),
    }
    paths = {
        k: archs.llama(k, *shape).write(Path(folder, f"{k}.gguf"))[0] for k, shape in shapes.items()
    }
    flags = ("--gpu", "24G,12G", "--ram", "512G")
    usual = to_exit(explain(paths["usual"], *flags), [])
    for what in ("tensors", "vocabulary"):
        ratio(f"ten times the {what}: time", to_exit(explain(paths[what], *flags), []), usual)
        growth = peak_mib(paths[what], *flags) / peak_mib(paths["usual"], *flags)
        print(f"ten times the {what}: memory {growth:.2f}")


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a server is stopped too
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = os.environ["XDG_STATE_HOME"] = folder
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
        parts = {
            "explain": time_explain,
            "memory": measure_memory,
            "growth": lambda: measure_growth(folder),
            "serve": lambda: time_serve(folder),
        }
        for name in sys.argv[1:] or parts:
            parts[name]()


if __name__ == "__main__":
    main()
