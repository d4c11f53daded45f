import json
import subprocess
import sys
from itertools import count
from unittest import mock

import pytest

from llamafit.launch import probing
from llamafit.launch.confirm import probe_until_settled
from llamafit.llamacpp.backends import HOST
from llamafit.llamacpp.probe_result import ProbeResult, ProbeRow
from llamafit.planner.decisions import solve
from llamafit.planner.warnings import find_warnings
from llamafit.units import GIB
from tests import stored_builds, support
from tests.memory.test_against_server import BEFORE, family

PLAN_EACH = """
import json, sys, llamafit
model, server, *contexts = sys.argv[1:]
plans = [llamafit.plan(model, ["-c", c], server=server).to_dict() for c in contexts]
print(json.dumps(plans))
"""


def test_with_real_probes_a_smaller_context_is_never_slower(lab):
    """Build 7880 reserves 3 GiB on Granite's second card, but only when it runs a pipeline."""
    command = [*support.on_cards(support.RTX_3060, support.RTX_3060), sys.executable, "-c"]
    command += [PLAN_EACH, support.zoo("granite-4.0-h-small"), support.server("cuda-7880")]
    plans = json.loads(subprocess.check_output([*command, "32768", "98304", "262144"]))
    seconds = [plan["speed"]["turn_seconds"] for plan in plans]
    assert seconds == sorted(seconds)
    for plan in plans[:2]:
        assert plan["spilled"] == 0 and "did not settle" not in str(plan["warnings"])


def confirmed(inputs, measure):
    """The plan that results if each probe gives what `measure` does."""
    with mock.patch.object(probing, "probe_plan", lambda job, plan: measure(plan)):
        return probe_until_settled(None, inputs)


def as_planned(plan, more_compute=0):
    """A probe that agrees with the formulas, but for the card's compute buffer."""
    usage = plan.usage

    def row(place, more):
        cache = usage[place, "kv"] + usage[place, "recurrent"]
        return ProbeRow(usage[place, "weights"], cache, usage[place, "compute"] + more)

    return ProbeResult({"CUDA0": row("CUDA0", more_compute), HOST: row(HOST, 0)})


def test_a_confirmed_plan_is_kept_when_no_later_one_fits():
    inputs = support.inputs(
        "llama-3.1-8b", support.machine(8), "-ctk f16", stored_builds.capabilities("cpu-9222")
    )
    runs = count()

    def measure(plan):
        """The first plan has room to spare, and every bolder one overflows."""
        return as_planned(plan, GIB if next(runs) else -plan.usage["CUDA0", "compute"])

    plan = confirmed(inputs, measure)
    assert next(runs) > 1 and plan.measured and plan.fits
    assert (plan.candidate, plan.ram_weight_bytes) == (solve(inputs).candidate, 0)


def test_probes_that_never_agree_end_in_a_warning():
    inputs = support.inputs("llama-3.1-8b", support.machine(16), "-ctk f16 -np 1")
    plan = confirmed(inputs, lambda plan: as_planned(plan, GIB))
    assert plan.fits and not plan.measured and "did not settle" in plan.warnings[0]


@pytest.mark.parametrize("card_mib", [24000, 1000])
def test_a_model_that_loops_though_its_header_does_not_say_so(script, tmp_path, card_mib):
    (path,) = family("nanbeige", {}, BEFORE).write(tmp_path / "model.gguf")
    server = script("debian", probe='exec $real "$@" --override-kv nanbeige.num_loops=int:2')

    def plan(*flags):
        words = "explain", path, "-c", "16k", "--server", server, "--json", *flags
        report = json.loads(
            support.run(*words, before=support.on_cards(f"A:{card_mib}:8.6")).stdout
        )
        chosen = report["argv"][report["argv"].index("-ngl") :]
        return chosen, report["pools"][0], report["warnings"]

    told = plan("--override-kv", "nanbeige.num_loops=int:2")
    assert plan() == told and (told[0][1] == "all") == (card_mib == 24000)


def test_a_probe_whose_weights_lie_elsewhere_frees_no_vram():
    def measure(plan):
        rows = as_planned(plan).rows
        weights = rows["CUDA0"].model_bytes
        rows["CUDA0"] = rows["CUDA0"]._replace(model_bytes=0)
        rows[HOST] = rows[HOST]._replace(model_bytes=rows[HOST].model_bytes + weights)
        return ProbeResult(rows)

    inputs = support.inputs("llama-3.1-8b", support.machine(12), "-ctk f16")
    plan = confirmed(inputs, measure)
    assert plan.context == solve(inputs).context and not plan.measured
    assert plan.usage[HOST, "weights"] > 4 * GIB
    assert any("4.3 GiB of weights elsewhere" in warning for warning in find_warnings(plan))
