"""Plans for the real Vulkan build, against the ledger of simulated cards."""

import pytest

from tests.memory.test_after_start import REUSE, serve
from tests.support import zoo

RDNA3 = "AMD Radeon RX 7900 XTX (RADV NAVI31):24560:vulkan"
RDNA4 = "AMD Radeon RX 9070 XT (RADV GFX1201):16304:vulkan:chip=rdna4"
ARC_B = "Intel(R) Arc(tm) B580 Graphics (BMG G21):12216:vulkan:chip=xe2"
IGPU = "AMD Radeon 780M Graphics (RADV PHOENIX):1800:vulkan:integrated"
FILL = [("/completion", {"prompt": [50] * 32750, "n_predict": 1})]


@pytest.mark.parametrize(
    ("card", "flags", "requests"),
    [
        (RDNA3, "-c 32k", FILL),  # copies an f16 cache
        (RDNA4, "-c 32k", FILL),  # does not
        (ARC_B, "-c 32k -ctk q8_0", FILL),
        (RDNA3, "-c 32k -fa off -ub 1024", FILL),  # the scores pass 4 GiB
        (RDNA4, "-c 64k -ub 64 -ctk q4_0 --cache-reuse 16", REUSE),
    ],
)
@pytest.mark.usefixtures("lab")
def test_the_plan_is_near_the_peak(tmp_path, card, flags, requests):
    plan, (used,) = serve(tmp_path, "llama-3.2-1b", "debian-vulkan", [card], flags, requests)
    items = [item for item in plan["pools"][0]["items"] if item["kind"] != "driver"]
    planned, peak = sum(item["bytes"] for item in items), used["peak"]["total"]
    assert not used["failures"] and peak <= planned <= peak * 1.02 + (40 << 20)


@pytest.mark.usefixtures("lab")
def test_pinned_memory_comes_out_of_an_igpus_limit(tmp_path):
    flags = "-c 16k --margin 0M"
    requests = [("/completion", {"prompt": [50] * 16000, "n_predict": 1})]
    plan, (used,) = serve(tmp_path, "llama-3.2-1b", "debian-vulkan", [IGPU], flags, requests)
    items = [i for i in plan["pools"][0]["items"] if i["place"] != "host" and i["kind"] != "driver"]
    assert plan["spilled"] and "--no-host" in plan["argv"] and not used["failures"]
    assert used["peak"]["total"] <= sum(item["bytes"] for item in items)


def test_without_flash_attention_the_scores_stay_under_4_gib(cli):
    def plan(*flags):
        words = zoo("llama-3.1-8b"), "--gpu", "vulkan:48G", "-fa", "off", "--json"
        return cli("explain", *words, *flags)

    automatic = plan("-ub", "512")
    assert 60000 < automatic.json["context"] < 65536  # 4 bytes x 32 heads x 512 x 65,536 is 4 GiB
    assert "Vulkan's 4 GiB" in automatic.out
    assert plan("-c", "100k").value("-ub") == "256"
    assert "on the CPU" in plan("-c", "100k", "-ub", "512").warnings[0]


def test_weights_are_pinned_only_within_the_drivers_limit(cli, stored_server):
    def argv(ram, *flags):
        words = zoo("gpt-oss-120b"), "--gpu", "vulkan:7900 XTX", "--system-ram", ram, "-c", "8k"
        return cli("flags", *words, "--server", stored_server(), *flags).out.split()

    # 38 GiB of experts are in RAM, and amdgpu lets a GPU use half of the RAM.
    assert "--load-mode" in argv("128G") and "--load-mode" not in argv("72G")
    assert "--no-host" in argv("72G", "-lm", "none")
    assert "--no-host" not in argv("128G", "-lm", "none")
