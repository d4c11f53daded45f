"""Sizes that llama-server logged on real GPUs. Each row of field.jsonl names its source."""

import json

import pytest

from llamafit.llamacpp.capabilities import Capabilities
from llamafit.memory.account import MemoryAccount
from llamafit.memory.configuration import CacheSettings, Configuration
from llamafit.model.header import Header, Tensor
from llamafit.model.shape import read_model
from llamafit.units import MIB
from tests import support

FILE = support.ROOT / "tests/data/field.jsonl"
ROWS = [json.loads(line) for line in FILE.read_bytes().splitlines()]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["id"])
def test_caches_and_checkpoints(row):
    name = row["architecture"]
    keys = {f"{name}.{k}": tuple(v) if isinstance(v, list) else v for k, v in row["keys"].items()}
    header = Header({"general.architecture": name, **keys}, (Tensor("x", (1,), "F32", 4),))
    model, build = read_model(name, header), Capabilities(**row["build"])
    cache = CacheSettings(**row["cache"])
    account = MemoryAccount(Configuration(model, build, support.machine(), cache, row["ubatch"]))

    assert account.caches.kv_before[-1] / MIB == pytest.approx(row["kv_mib"], rel=0.001)
    assert account.caches.recurrent_before[-1] / MIB == pytest.approx(
        row["recurrent_mib"], rel=0.001
    )
    if row["checkpoint_mib"]:
        assert account.snapshot.checkpoint_bytes / MIB == pytest.approx(
            row["checkpoint_mib"], rel=0.001
        )
    for tokens, mib in row["saved_prompts"]:
        assert account.snapshot.entry_bytes(tokens, 0) / MIB >= mib * 0.999
        if not model.window:  # a window is saved only as far as it is filled
            assert account.snapshot.entry_bytes(tokens, 0) / MIB == pytest.approx(mib, rel=0.001)
