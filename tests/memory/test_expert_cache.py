"""The expert cache's memory, against what a real build logs when it allocates it."""

import json
import re
import shlex

import pytest

from llamafit.units import MIB
from tests import support
from tests.support import zoo

CARD = "RTX 4060:8188:8.9"


@pytest.mark.parametrize(
    ("cards", "flags"),
    [
        (1, "--cpu-moe --moe-cache-mib 4000"),
        (1, "--moe-cache-mib 2000"),
        (2, "--cpu-moe --moe-cache-mib 9000"),
        (2, "--cpu-moe --moe-cache-mib 4000 -ts 3,1"),
        (3, "--n-cpu-moe 4 --moe-cache-mib 4000 -ts 1,1,1"),  # more than those experts need
    ],
)
def test_each_card_gets_what_the_server_allocates(debian, tmp_path, cards, flags):
    before = support.on_cards(*[CARD] * cards)
    line = f"{zoo('qwen3-30b-a3b')} --server {debian} -c 4096 -ub 512 -lm mmap {flags}"
    plan = json.loads(support.run("flags", *shlex.split(line), "--json", before=before).stdout)
    items = [item for pool in plan["pools"] for item in pool["items"]]
    ours = {i["place"]: i["bytes"] / MIB for i in items if i["kind"] == "expert_cache"}

    with support.serving([*before, *plan["argv"], "-lv", "4"], tmp_path) as server:
        assert server.answers()
    log = server.log.read_text()
    theirs = dict(re.findall(r"(CUDA\d) MoE cache size = +([\d.]+)", log))
    assert ours and ours.keys() == theirs.keys()
    for card, mib in theirs.items():
        assert 0 <= ours[card] - float(mib) < 16
    logged_kv = sum(map(float, re.findall(r"KV buffer size = +([\d.]+)", log)))
    planned_kv = sum(item["bytes"] for item in items if item["kind"] == "kv") / MIB
    assert planned_kv == pytest.approx(logged_kv, abs=16)
