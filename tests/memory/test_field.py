"""Sizes that llama-server logged on real GPUs. Each row of field.jsonl names its source."""

import json

import pytest

from llamafit.memory.account import Account
from llamafit.memory.setup import Settings
from llamafit.model.header import Header, Tensor
from llamafit.model.shape import read_model
from llamafit.server.dialect import Dialect
from llamafit.units import MIB
from tests import support

ROWS = [json.loads(line) for line in (support.ROOT / "tests/data/field.jsonl").open()]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["id"])
def test_caches_and_checkpoints(row):
    name = row["architecture"]
    keys = {f"{name}.{k}": tuple(v) if isinstance(v, list) else v for k, v in row["keys"].items()}
    header = Header({"general.architecture": name, **keys}, (Tensor("x", (1,), "F32", 4),))
    setup = support.setup(
        read_model(name, header), support.machine(), "", Dialect(**row["dialect"])
    )
    account = Account(setup, Settings(**row["settings"]))

    assert account.caches.kv_before[-1] / MIB == pytest.approx(row["kv_mib"], rel=0.001)
    assert account.caches.recurrent_before[-1] / MIB == pytest.approx(
        row["recurrent_mib"], rel=0.001
    )
    if row["checkpoint_mib"]:
        assert account.saved.checkpoint_bytes / MIB == pytest.approx(
            row["checkpoint_mib"], rel=0.001
        )
    for tokens, mib in row["saved_prompts"]:
        assert account.saved.entry_bytes(tokens, 0) / MIB >= mib * 0.999
        if not setup.model.window:  # a window is saved only as far as it is filled
            assert account.saved.entry_bytes(tokens, 0) / MIB == pytest.approx(mib, rel=0.001)
