#!/usr/bin/env python3
"""Plan on machines that people have reported, and compare with what is true of them.

Each case in machines.toml gives a server's device list, the RAM and a command line. A stand-in
prints that list and a real build's --help, so there is no probe. See README.md.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
LAB = Path(os.environ.get("LLAMAFIT_LAB") or Path.home() / ".cache/llamafit-lab")
MIB, GIB = 1 << 20, 1 << 30

FAKE_RAM = """
import psutil
real = psutil.virtual_memory
psutil.virtual_memory = lambda: real()._replace(total={total}, available={available})
"""
STAND_IN = """#!/bin/sh
{dispatch}
case "$*" in
  *--list-devices*) cat "{folder}/startup" >&2; cat "{folder}/devices" ;;
  *--version*) cat "{folder}/version" >&2 ;;
  *--help*) cat "{folder}/help" ;;
  *) exit 1 ;;
esac
"""
DISPATCH = """[ "$1" = serve ] && shift || { echo "Usage: llama <command> [options]"; exit 0; }"""


@dataclass
class Case:
    devices: list[str]
    ram_gib: list[float]  # total, available
    line: str = ""
    startup: list[str] = field(default_factory=list)  # what the backend logs before the list
    build: str = "debian"  # whose --help the stand-in prints
    help_edit: list[str] = field(default_factory=list)  # old text, new text
    version: str = "version: 0.7.0 (build 11669, commit 0000000)"
    program: str = "llama-server"
    discrete: list[str] | None = None  # exactly these have memory of their own
    uses: list[str] | None = None  # exactly these get weights
    max_spilled_mib: int | None = None
    items_mib: dict[str, list[int]] = field(default_factory=dict)  # "place kind": least, most


@cache
def help_text(build: str) -> str:
    server = LAB / build / "bin/llama-server"
    return subprocess.run([server, "--help"], capture_output=True, text=True, check=True).stdout


def set_up(case: Case, folder: Path) -> dict[str, str]:
    total, available = (int(gib * GIB) for gib in case.ram_gib)
    dispatch = DISPATCH if case.program == "llama" else ""
    usage = help_text(case.build)
    files = {
        "sitecustomize.py": FAKE_RAM.format(total=total, available=available),
        "startup": "".join(f"{line}\n" for line in case.startup),
        "devices": "Available devices:\n" + "".join(f"  {line}\n" for line in case.devices),
        "version": f"{case.version}\n",
        "help": usage.replace(*case.help_edit) if case.help_edit else usage,
        case.program: STAND_IN.format(dispatch=dispatch, folder=folder),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / case.program).chmod(0o755)
    places = ("PYTHONPATH", "XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME")
    return {"PATH": f"{folder}:/usr/bin:/bin"} | dict.fromkeys(places, str(folder))


def ask(words: list[str], env: dict[str, str]) -> Any:
    done = subprocess.run([*words, "--json"], env=env, capture_output=True, text=True, timeout=60)
    if done.returncode:
        refusal = done.returncode == 3 and json.loads(done.stdout)["refusal"]
        raise RuntimeError(f"status {done.returncode}: {refusal or done.stderr.strip()[-150:]}")
    return json.loads(done.stdout)


def shortfalls(case: Case, llamafit: str, zoo: Path, env: dict[str, str]) -> list[str]:
    found = []
    if case.discrete is not None:
        devices = ask([llamafit, "devices"], env)["devices"]
        if (own := [d["name"] for d in devices if d["pool"] != "host"]) != case.discrete:
            found.append(f"takes {own} for discrete, not {case.discrete}")
    if not case.line:
        return found
    words = shlex.split(case.line.format(zoo=zoo))
    plan = ask([llamafit, "flags", *words, "--no-probe"], env)
    items = [item for pool in plan["pools"] for item in pool["items"]]
    used = sorted({item["place"] for item in items if item["kind"] == "weights"} - {"host"})
    if case.uses is not None and used != case.uses:
        found.append(f"puts weights on {used}, not {case.uses}")
    if case.max_spilled_mib is not None and plan["spilled"] > case.max_spilled_mib * MIB:
        found.append(f"spills {plan['spilled'] // MIB} MiB")
    if case.program == "llama" and plan["argv"][1] != "serve":
        found.append("does not run `llama serve`")
    for name, (least, most) in case.items_mib.items():
        mib = (
            sum(item["bytes"] for item in items if f"{item['place']} {item['kind']}" == name) // MIB
        )
        if not least <= mib <= most:
            found.append(f"{name} is {mib} MiB, not {least} to {most}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: every case")
    parser.add_argument("--llamafit", default="llamafit", help="the command under test")
    parser.add_argument("--cases", type=Path, default=HERE / "machines.toml")
    parser.add_argument("--zoo", type=Path, default=LAB / "zoo")
    args = parser.parse_args()
    llamafit = os.path.abspath(shutil.which(args.llamafit) or args.llamafit)  # cases replace PATH
    table = tomllib.loads(args.cases.read_text())
    failed, names = [], args.names or list(table)
    for name in names:
        case = Case(**table[name])
        with tempfile.TemporaryDirectory() as folder:
            try:
                found = shortfalls(case, llamafit, args.zoo, set_up(case, Path(folder)))
            except RuntimeError as error:
                found = [str(error)]
        print(f"{name:<28}{'; '.join(found) or 'right'}", flush=True)
        if found:
            failed.append(name)
    print(f"{len(names) - len(failed)} of {len(names)} machines are right", *failed, sep="; ")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
