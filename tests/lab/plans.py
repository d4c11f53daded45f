#!/usr/bin/env python3
"""Hold llamafit's choices against what someone who tunes by hand would accept.

Each case in plans.toml is a line for `llamafit explain` on a pretend machine, with the build
`debian` as the server. Speeds are llamafit's own estimates: this judges the choice, not those.
"""

import argparse
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
LAB = Path(os.environ.get("LLAMAFIT_LAB") or Path.home() / ".cache/llamafit-lab")
ENOUGH_CONTEXT = 32768

Plan = dict[str, Any]


@dataclass
class Case:
    line: str  # with `sweep`, {vram} is a size in MiB
    sweep: list[int] = field(default_factory=list)  # first, last, step
    more_help: str = ""  # a flag of a later build
    min_context: int = 0
    has: list[str] = field(default_factory=list)  # patterns, searched in the server's command
    lacks: list[str] = field(default_factory=list)
    at_least: dict[str, int] = field(default_factory=dict)  # flag: value
    as_fast_as: str = ""  # another line, whose replies may be at most 10% faster
    chooses_or_offers: list[str] = field(default_factory=list)  # all in one command
    never_offers: str = ""
    offers_keep: str = ""  # every offered command has it


def explain(line: str, case: Case, args: argparse.Namespace, vram: int = 0) -> Plan:
    words = shlex.split(line.format(zoo=args.zoo, vram=vram))
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(HERE / "later-build", Path(folder, "llama-server"))
        places = ("XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME")
        env = {"PATH": f"{folder}:/usr/bin:/bin"} | dict.fromkeys(places, folder)
        env["LAB_SERVER"] = str(LAB / "debian/bin/llama-server")
        env |= {"LAB_BUILD_NUMBER": args.build_number, "LAB_MORE_HELP": case.more_help}
        command = [args.llamafit, "explain", *words, "--json"]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    if done.returncode:
        refusal = done.returncode == 3 and json.loads(done.stdout)["refusal"]
        raise RuntimeError(f"status {done.returncode}: {refusal or done.stderr.strip()[-150:]}")
    return json.loads(done.stdout)


def reply_tps(plan: Plan) -> float:
    return plan["speed"]["generation_tps"]


def faults_of_flags(plan: Plan, case: Case) -> Iterator[str]:
    argv, command = plan["argv"], " ".join(plan["argv"])
    if plan["context"] < case.min_context:
        yield f"a context of {plan['context']}"
    yield from (f"lacks {pattern}" for pattern in case.has if not re.search(pattern, command))
    yield from (f"has {pattern}" for pattern in case.lacks if re.search(pattern, command))
    for flag, least in case.at_least.items():
        if flag in argv and (value := int(argv[argv.index(flag) + 1])) < least:
            yield f"{flag} {value}"


def faults_of_offers(plan: Plan, case: Case) -> Iterator[str]:
    offers = [" ".join(offer["argv"]) for offer in plan["offers"]]
    commands = [" ".join(plan["argv"]), *offers]
    if not any(all(re.search(p, c) for p in case.chooses_or_offers) for c in commands):
        yield f"neither chooses nor offers {' with '.join(case.chooses_or_offers)}"
    if case.never_offers and any(re.search(case.never_offers, offer) for offer in offers):
        yield f"offers {case.never_offers}"
    if not all(re.search(case.offers_keep, offer) for offer in offers):
        yield f"offers to drop {case.offers_keep}"


def cliffs(plans: dict[int, Plan]) -> Iterator[str]:
    """More memory may cost over a fifth of the first 32k only for replies that are 15% faster."""
    for (_, before), (vram, after) in itertools.pairwise(plans.items()):
        had, has = (min(plan["context"], ENOUGH_CONTEXT) for plan in (before, after))
        if has < 0.8 * had and reply_tps(after) < 1.15 * reply_tps(before):
            yield f"at {vram} MiB the context falls from {had} to {has}"


def faults(case: Case, args: argparse.Namespace) -> list[str]:
    first, last, step = case.sweep or (0, 0, 1)
    plans = {vram: explain(case.line, case, args, vram) for vram in range(first, last + 1, step)}
    found = list(cliffs(plans))
    for plan in plans.values():
        found += [*faults_of_flags(plan, case), *faults_of_offers(plan, case)]
        if case.as_fast_as:
            ours, theirs = reply_tps(plan), reply_tps(explain(case.as_fast_as, case, args))
            if ours * 1.1 < theirs:
                found.append(f"replies at {ours:.0f} tokens/s, where {theirs:.0f} is to be had")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: every case")
    parser.add_argument("--llamafit", default="llamafit", help="the command under test")
    parser.add_argument("--cases", type=Path, default=HERE / "plans.toml")
    parser.add_argument("--zoo", type=Path, default=LAB / "zoo")
    parser.add_argument("--build-number", default="", help="that the server claims")
    args = parser.parse_args()
    args.llamafit = os.path.abspath(shutil.which(args.llamafit) or args.llamafit)  # PATH changes
    table = tomllib.loads(args.cases.read_text())
    failed, names = [], args.names or list(table)
    for name in names:
        try:
            found = faults(Case(**table[name]), args)
        except RuntimeError as error:
            found = [str(error)]
        print(f"{name:<30}{'; '.join(found[:3]) or 'right'}", flush=True)
        if found:
            failed.append(name)
    print(f"{len(names) - len(failed)} of {len(names)} plans are right", *failed, sep="; ")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
