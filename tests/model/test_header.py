import contextlib
import functools
import struct
import sys

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamafit.errors import InputError
from llamafit.model.files import LocalFile
from llamafit.model.header import Skipped, read_header
from llamafit.model.shape import read_model
from llamafit.model.types import type_tables
from llamafit.planner.decisions import solve
from llamafit.report.arithmetic import arithmetic
from tests import support


class InMemory:
    name = "memory.gguf"

    def __init__(self, data, size_bytes=None):
        self.data, self.size_bytes = data, size_bytes or len(data)

    def read(self, offset, count):
        return self.data[offset : offset + count].ljust(count, b"\0")


@pytest.mark.parametrize("name", ["tiny-hybrid", "tiny-moe", "tiny-swa-mmproj"])
def test_the_walk_agrees_with_the_gguf_package(name):
    ours, theirs = read_header(LocalFile(support.zoo(name))), gguf.GGUFReader(support.zoo(name))
    assert list(ours.tensors) == [
        (t.name, tuple(t.shape), t.tensor_type.name, t.n_bytes) for t in theirs.tensors
    ]
    fields = {k: f.contents() for k, f in theirs.fields.items() if not k.startswith("GGUF.")}
    assert ours.metadata.keys() == fields.keys()
    for key, value in ours.metadata.items():
        if isinstance(value, Skipped):
            assert value.length == len(fields[key])
        else:
            assert (list(value) if isinstance(value, tuple) else value) == fields[key]


def test_types_come_from_the_gguf_package_which_a_warm_start_does_not_import():
    assert type_tables().tensor_types[gguf.GGMLQuantizationType.NVFP4] == ("NVFP4", 64, 36)
    assert type_tables().quant_names[gguf.LlamaFileType.MOSTLY_Q1_0] == "Q1_0"
    words = "explain", support.zoo("tiny-dense"), "--gpu", "8G"
    cold, warm = (support.run(*words, variables={"PYTHONPROFILEIMPORTTIME": "1"}) for _ in "12")
    assert "gguf.constants" in cold.stderr and "gguf.constants" not in warm.stderr


def test_an_unknown_type_is_sized_from_the_offsets(monkeypatch):
    expected = [t.n_bytes for t in gguf.GGUFReader(support.zoo("tiny-dense")).tensors]
    monkeypatch.delitem(type_tables().tensor_types, gguf.GGMLQuantizationType.Q4_K)
    tensors = read_header(LocalFile(support.zoo("tiny-dense"))).tensors
    assert [t.size_bytes for t in tensors] == expected
    assert "type 12" in {t.type for t in tensors}


def header(tensors=0, keys=1, body=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + body


KEY = struct.pack("<Q", 1) + b"k"
HUGE = 1 << 60
PAST_LIMITS = {
    "tensors": header(tensors=HUGE),
    "metadata keys": header(keys=HUGE),
    "bytes in a name": header(body=struct.pack("<Q", HUGE)),
    "bytes in a value": header(body=KEY + struct.pack("<IQ", 8, HUGE)),
    "items in an array": header(body=KEY + struct.pack("<IIQ", 9, 8, HUGE)),
    "bytes of header": header(body=KEY + struct.pack("<IIQQ", 9, 8, 2, HUGE)),
    "nests arrays": header(body=KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000),
    "dimensions": header(1, 0, KEY + struct.pack("<I", 1 << 30)),
}


@pytest.mark.parametrize("cause", PAST_LIMITS)
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_counts_past_the_limits_are_refused_under_a_memory_cap(tmp_path, cause):
    path = tmp_path / "bad.gguf"
    with path.open("wb") as file:
        file.write(PAST_LIMITS[cause])
        file.truncate(8 << 30)
    capped = ["bash", "-c", 'ulimit -v 524288; exec "$@"', "-"]
    result = support.run("explain", path, before=capped)
    assert result.returncode == 2 and cause in result.stderr and result.stderr.count("\n") == 1


@functools.cache
def sound(name):
    source = LocalFile(support.zoo(name))
    data = source.read(0, 1 << 17)
    keys_end, tensors_start = data.index(b"tokenizer.ggml"), data.index(b"token_embd.weight")
    return data, source.size_bytes, [*range(keys_end), *range(tensors_start, tensors_start + 1500)]


@functools.cache
def sound_header(name):
    return read_header(InMemory(*sound(name)[:2]))


@given(
    st.sampled_from(["tiny-moe", "tiny-swa", "tiny-hybrid"]),
    st.lists(st.tuples(st.integers(0, 10_000), st.binary(min_size=1, max_size=4)), max_size=3),
)
def test_a_damaged_header_gives_a_plan_or_an_input_error(name, damage):
    data, size_bytes, spots = sound(name)
    data = bytearray(data)
    for spot, junk in damage:
        start = spots[spot % len(spots)]
        data[start : start + len(junk)] = junk
    with contextlib.suppress(InputError):
        model = read_model(name, read_header(InMemory(bytes(data), size_bytes)))
        plan = solve(support.inputs(model, support.machine(2)))
        assert all(each.reason + arithmetic(plan, each) for each in plan.decisions)


@given(st.sampled_from(["tiny-moe", "tiny-swa", "tiny-hybrid"]), st.data())
def test_any_value_of_a_key_gives_a_plan_or_an_input_error(name, data):
    header = sound_header(name)
    numbers = st.sampled_from([0, 1, 2, 33, 4096, 2**31 - 1, 2**32 - 1, -1, 2**63])
    values = numbers | st.lists(numbers, max_size=13).map(tuple) | st.floats() | st.text(max_size=3)
    keys = st.sampled_from([key for key in header.metadata if "tokenizer" not in key])
    changes = data.draw(st.dictionaries(keys, values, max_size=2))
    with contextlib.suppress(InputError):
        plan = solve(support.inputs(read_model(name, header, changes.items()), support.machine(2)))
        assert all(each.reason + arithmetic(plan, each) for each in plan.decisions)
