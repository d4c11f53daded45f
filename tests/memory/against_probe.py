"""Compares computed sizes with a real build's probe. The accuracy benchmark uses it too."""

import os
from typing import NamedTuple

import llamafit
from llamafit.llamacpp import probe
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.build import read_server
from llamafit.units import MIB
from tests import support

CARD = "Simulated:900000:8.9"


class Sample(NamedTuple):
    case: str
    place: str
    kind: str
    ours_mib: float
    theirs_mib: int  # rounded down

    @property
    def error_mib(self):
        difference = self.ours_mib - self.theirs_mib
        return difference if difference < 0 else max(difference - 1, 0)

    @property
    def passes(self):
        if self.kind == "compute":
            return self.error_mib >= -32
        return abs(self.error_mib) <= max(1, self.theirs_mib * 0.002)


def compare(path, build, flags):
    """Every item of one set of flags. The probe maps nothing and counts every table as loaded."""
    server, words = read_server(support.server(build), os.environ), flags.split()
    if server.capabilities.has("--no-mmap"):
        words.append("--no-mmap")
    else:
        words += ["--load-mode", "none", "--lazy-mode", "off"]
    plan = llamafit.plan(path, words, server=server.path, ram="2T", no_probe=True)
    items = [item for pool in plan.to_dict()["pools"] for item in pool["items"]]
    arguments = support.arguments(plan.argv[1:], server.capabilities)
    measured = probe.measure(server, [path], arguments, [CARD])
    # With no GPU in use, the BLAS backend reports the CPU's compute buffer a second time.
    twice = measured.rows.keys() == {HOST} and "BLAS" in server.list_devices(None, {})
    case = f"{os.path.basename(path)} {flags}"
    for place, row in measured.rows.items():
        for kind, ours, theirs in (
            ("weights", ["weights"], row.model_bytes),
            ("cache", ["kv", "recurrent"], row.context_bytes),
            ("compute", ["compute"], row.compute_bytes // (2 if twice else 1)),
        ):
            size = sum(i["bytes"] for i in items if i["place"] == place and i["kind"] in ours)
            yield Sample(case, place, kind, size / MIB, theirs // MIB)
