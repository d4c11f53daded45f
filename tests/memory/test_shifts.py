"""Room for a shift of a quantized cache, which any request can ask for with `n_cache_reuse`."""

from dataclasses import replace

import pytest

from llamafit.planner.decisions import solve
from llamafit.units import MIB
from tests import stored_builds, support
from tests.memory.test_after_start import REUSE, serve, spare_mib

Q8 = "-c 128k -np 1 -ub 512 -ctk q8_0 -ctv q8_0"
ASKING_FOR_REUSE = [(path, body | {"n_cache_reuse": 16}) for path, body in REUSE]


@pytest.mark.parametrize(
    ("name", "build", "card", "flags"),
    [
        ("llama-3.2-1b", "debian-vulkan", "Radeon RX 6700 XT:5200:vulkan:chip=rdna2", "-c 128k"),
        ("tiny-dense", "debian", "A:1000:8.6", "-ctk q8_0 -ctv q8_0"),
    ],
    ids=["our type", "our context"],
)
@pytest.mark.usefixtures("lab")
def test_a_request_can_shift_the_cache_that_llamafit_sized(tmp_path, name, build, card, flags):
    plan, (used,) = serve(tmp_path, name, build, [card], flags, ASKING_FOR_REUSE)
    assert "q8_0" in plan["argv"] and not used["failures"]
    assert 0 <= spare_mib(plan["pools"][0], used) < 300  # a full context takes 256 more on Vulkan


def added_mib(name, draft=None):
    """What --cache-reuse adds to a plan with a q8_0 cache."""

    def planned_bytes(more):
        if draft:
            more += f" -md {draft} -ctkd q8_0 -ctvd q8_0"
        build = stored_builds.capabilities("debian")
        inputs = support.inputs(name, support.machine(400), f"{Q8} {more}", build)
        return solve(replace(inputs, draft=draft and support.model(draft))).pools[0].planned_bytes

    return (planned_bytes("--cache-reuse 32") - planned_bytes("")) // MIB


def test_a_shift_outgrows_the_compute_buffer():
    assert added_mib("llama-3.1-8b") >= 1026 - 682 - 64  # build 11669's buffer after and before


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        ("qwen3.5-27b", None),  # several positions for each token
        ("qwen3.5-27b", "qwen3-0.6b"),  # a draft is shifted only with its model
        ("gpt-oss-20b", None),  # a sliding window
        ("deepseek-v4-flash", None),
        ("granite-4.0-h-small", None),  # no RoPE
        ("glm-4.5-air", None),  # RoPE on half of each head, which the compute buffer holds
    ],
)
def test_nothing_is_counted_where_the_server_allocates_nothing(name, draft):
    """Build 11669 ignores `n_cache_reuse` for these, or shifts within its compute buffer."""
    assert added_mib(name, draft) == 0
