"""Tight plans with random flags, served on simulated cards and worked to their peak.

    python -m benchmarks.sweep [--seed N] [--plans N] [--only NUMBER...] [-- llamafit's options]

A plan counts when it is tight: on some card it leaves less than 256 MiB that is neither planned nor
margin. It fails when an allocation fails, the server dies, or a request is refused. The requests
are written here and not taken from `llamafit check`, so that they share no blind spot with it.
"""

import argparse
import base64
import itertools
import json
import os
import random
import shlex
import signal
import struct
import sys
import tempfile
import time
import urllib.error
import zlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import llamafit
from llamafit.units import MIB
from tests import support

TIGHT_BYTES = 256 * MIB
DOES_NOT_FIT = 3
CONTEXT_MIB = 300  # what opening a simulated card takes
MARGIN_MIB = 128  # the default; giving it turns off the room that an automatic context leaves
TENSOR_SPLIT_MIB = 350  # about what -sm tensor adds on each card
ON_EVERY_CARD = ("driver", "compute", "scratch")
# The host's caches would take real memory and time here, and nothing on a card.
EVERY_LINE = f"--json --margin {MARGIN_MIB}M --cache-ram 0 --swa-checkpoints 0".split()
PLAIN_TOKEN = 64


class Model(NamedTuple):
    name: str
    builds: tuple[str, ...] = ("debian", "cuda-7880")
    modes: tuple[str, ...] = ("row", "tensor")  # the split modes that load it
    add_ons: tuple[str, ...] = ()
    embeds: bool = False


DRAFT = f"-md {support.zoo('qwen3-0.6b')}"
MODELS = (
    Model("llama-3.2-1b"),
    Model("qwen3-0.6b", add_ons=(DRAFT,), embeds=True),
    Model("llama-3.1-8b", add_ons=(f"--lora {support.zoo('llama-3.1-8b-lora')}",), embeds=True),
    Model("gemma-3-12b", add_ons=(f"--mmproj {support.zoo('gemma-3-12b-mmproj')}",)),
    Model("gpt-oss-20b"),
    Model("qwen3-30b-a3b"),
    Model("glm-4.7-flash", modes=()),
    Model("granite-4.0-h-small", modes=()),
    Model("gemma-4-26b-a4b", builds=("debian",), modes=("tensor",)),
    Model("qwen3.6-27b-mtp", builds=("debian",), add_ons=("--spec-type draft-mtp",)),
)


class Case(NamedTuple):
    number: int
    build: str
    model: str
    cards: list[str]
    flags: list[str]

    def __str__(self):
        cards = " + ".join(":".join(card.split(":")[1:3]) for card in self.cards)
        flags = shlex.join(Path(word).stem if "/" in word else word for word in self.flags)
        return f"{self.number:>3} {self.build} {self.model} on {cards}: {flags}"


def sometimes(draw, chance, *choices):
    return draw.choice(choices).split() if choices and draw.random() < chance else []


def draw_flags(draw, model, build, card_count):
    flags = sometimes(draw, 0.4, "-np 1", "-np 2", "-np 3 -kvu", "-np 12 -kvu")
    flags += sometimes(draw, 0.4, "-ub 128", "-ub 256", "-ub 1024", "-ub 2048")
    mode = "tensor" if build == "debian" else "row"
    is_shared = card_count > 1 and mode in model.modes and draw.random() < 0.5
    caches = ["-ctk q8_0 -ctv q8_0", "-ctk q4_0 -ctv q4_0"]
    flags += sometimes(draw, 0.6, *caches, *caches, "-fa on" if is_shared else "-fa off")
    if model.embeds and draw.random() < 0.25:
        # Each token of an input that is pooled by its mean may have logits, in real RAM.
        flags += ["--embeddings", "--pooling", "mean" if "-ub" in flags else "last"]
    else:
        flags += sometimes(draw, 0.5, "--context-shift", "--cache-reuse 32")
        # llama.cpp itself aborts on an adapter with -sm row or tensor, and on backend sampling
        # there or for many slots.
        add_ons = [words for words in model.add_ons if not (is_shared and "--lora" in words)]
        flags += sometimes(draw, 0.5, *add_ons)
        if not {"-md", "--spec-type"} & set(flags):
            flags += sometimes(draw, 0.15, "--spec-type ngram-map-k")
        flags += sometimes(draw, 0 if is_shared or "12" in flags else 0.1, "--backend-sampling")
    if not is_shared:
        return flags, []
    # With -sm tensor the CPU would compute what is in RAM, for the whole context.
    return flags, ["-sm", mode, *(["--gpu-only"] if mode == "tensor" else [])]


def draw_cards(draw, model, build, flags, count, more_mib):
    """Together about as large as the line needs, or one time in five up to a tenth smaller."""
    words = [*flags, *([] if "-ub" in flags else ["-ub", "512"])]
    # The older build starts only on a card, and is much like what is assumed of no build at all.
    server = support.server(build) if build == "debian" else None
    plan = llamafit.plan(support.zoo(model.name), words, gpu="1T", server=server)
    items = plan.to_dict()["pools"][0]["items"]
    each_mib = sum(item["bytes"] for item in items if item["kind"] in ON_EVERY_CARD) // MIB
    shared_mib = sum(item["bytes"] for item in items) // MIB - each_mib
    shared_mib *= draw.uniform(0.9, 1) if draw.random() < 0.2 else 1
    each_mib += CONTEXT_MIB + MARGIN_MIB + more_mib + draw.randint(-50, 150)
    # The simulation cannot route experts on cards without integer kernels.
    capabilities = ["8.6", "8.9", "9.0"]
    if not support.model(model.name).experts:
        capabilities += ["6.1", "7.0", "7.5"]
    shares = [draw.uniform(1, 3) for _ in range(count)]
    sizes = (int(shared_mib * share / sum(shares)) + each_mib for share in shares)
    return [f"Simulated:{mib}:{draw.choice(capabilities)}:late=256" for mib in sizes]


def draw_case(seed, number):
    draw = random.Random(f"{seed} {number}")
    model = draw.choice(MODELS)
    build, card_count = draw.choice(model.builds), draw.choice((1, 1, 1, 2, 2, 3))
    flags, mode = draw_flags(draw, model, build, card_count)
    context = ["-c", str(draw.randrange(4096, 20000, 1024))]
    more_mib = TENSOR_SPLIT_MIB if "tensor" in mode else 0
    cards = draw_cards(draw, model, build, flags + context, card_count, more_mib)
    return Case(number, build, model.name, cards, [*draw.choice(([], context)), *flags, *mode])


def tokens(seed, count):
    return [40 + (seed + i * (seed % 7 + 1) + i * i // 97) % 200 for i in range(count)]


def completion(prompt, reply_tokens=1, **more):
    body = {"prompt": prompt, "n_predict": reply_tokens, "logit_bias": [[PLAIN_TOKEN, 1000]]}
    return "/completion", body | more


def image_chat(side=1024):
    def chunk(kind, data):
        checksum = struct.pack(">I", zlib.crc32(kind + data))
        return struct.pack(">I", len(data)) + kind + data + checksum

    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    png += chunk(b"IDAT", zlib.compress(bytes(side * (side + 1)))) + chunk(b"IEND", b"")
    image = {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"}
    content = [{"type": "image_url", "image_url": image}]
    return "/v1/chat/completions", {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 1,
    }


def requests(flags, plan, context, slots):
    """`context` is a slot's, as the server announces it."""
    full = context - 8
    if "--embeddings" in flags:
        ubatch = int(value_of("-ub", plan["argv"]) or 512)
        yield "/embedding", {"content": [tokens(1, full if "last" in flags else min(full, ubatch))]}
        return
    if "--mmproj" in flags:
        yield image_chat()
    if "--spec-type" in flags or "-md" in flags:
        yield completion([[PLAIN_TOKEN] * 70] * slots, 60 if "ngram-map-k" in flags else 8)
    yield completion([tokens(slot, 8) for slot in range(slots)], 3)
    if "--lora" in flags:
        yield completion(tokens(2, 600), lora=[{"id": 0, "scale": 0.5}])
    streams = max(round(plan["context"] / context), 1)
    yield completion([tokens(20 + stream, full) for stream in range(min(streams, slots))])
    if "--context-shift" in flags:
        yield completion(tokens(20, full), 12)
    if "--cache-reuse" in flags:
        history = tokens(20, full)
        yield completion(history[:50] + history[100:] + [PLAIN_TOKEN])


def value_of(flag, argv):
    return next((value for name, value in itertools.pairwise(argv) if name == flag), None)


def is_tight(plan):
    cards = [pool for pool in plan["pools"] if pool["name"] != "host" and pool["planned"]]
    return any(p["available"] - p["planned"] - p["margin"] < TIGHT_BYTES for p in cards)


def work(case, served):
    """What went wrong, `refused`, `loose`, or `held`."""
    if not served.started():
        return "refused" if served.process.returncode == DOES_NOT_FIT else "NO START"
    log = served.log.read_text(errors="replace")
    plan, _ = json.JSONDecoder().raw_decode(log, log.index("{"))
    if not is_tight(plan):
        return "loose"
    announced = served.call("/props")
    context, slots = announced["default_generation_settings"]["n_ctx"], announced["total_slots"]
    try:
        for path, body in requests(case.flags, plan, context, slots):
            served.call(path, body)
    except urllib.error.HTTPError as error:
        return f"HTTP {error.code} {error.read()[:120]}"
    except OSError:
        return "DIED"
    return "held"


def run(case, options, folder):
    """The outcome, and the least that was free on a card, in MiB."""
    ledger = folder / f"{case.number}.json"
    argv = [*support.on_cards(*case.cards, ledger=ledger), *support.LLAMAFIT, "serve"]
    argv += [support.zoo(case.model), "--server", support.server(case.build), *EVERY_LINE]
    environment = os.environ | {
        "XDG_CACHE_HOME": str(folder / "cache"),
        "XDG_STATE_HOME": str(folder / "state"),
        "GGML_NO_BACKTRACE": "1",
        # Copying weights into RAM would take most of the time.
        "LLAMA_ARG_LOAD_MODE": "mmap",
        "LLAMA_ARG_MMAP": "1",
    }
    with support.serving([*argv, *case.flags, *options], folder, env=environment) as served:
        outcome = work(case, served)
    served.log.rename(folder / f"{case.number}.log")
    cards = json.loads(ledger.read_text())["cards"]
    if any(card["failures"] for card in cards):
        outcome = f"FAILED ALLOCATION ({outcome})"
    return outcome, min(card["min_free"] for card in cards) // MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plans", type=int, default=60, help="how many tight plans to work")
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="repeat these cases")
    parser.add_argument("options", nargs="*", help="for llamafit, such as `-- --margin 0M`")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    folder = Path(tempfile.mkdtemp(prefix="sweep-"))
    print(f"logs in {folder}")

    outcomes, least_free, started = Counter(), [], time.monotonic()
    for number in args.only or itertools.count(1):
        case, case_started = draw_case(args.seed, number), time.monotonic()
        outcome, free_mib = run(case, args.options, folder)
        seconds = time.monotonic() - case_started
        print(f"{outcome:<8}{free_mib:>6} MiB free{seconds:>4.0f} s {case}", flush=True)
        outcomes[outcome if outcome in ("held", "refused", "loose") else "failed"] += 1
        if outcome == "held":
            least_free.append(free_mib)
        if outcomes["held"] + outcomes["failed"] == args.plans:
            break
    print(
        f"{outcomes['held']} tight plans held and {outcomes['failed']} failed; "
        f"{outcomes['refused']} lines were refused and {outcomes['loose']} plans were not tight. "
        f"The least free on a card was {min(least_free, default=0)} MiB. "
        f"{time.monotonic() - started:.0f} s."
    )
    return 1 if outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
