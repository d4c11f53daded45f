"""Weights whose type a GPU has no kernel for, or has to convert."""

import json
from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Type
from msgspec import structs

from llamafit.llamacpp.backends import HOST
from llamafit.model.files import read_local
from llamafit.model.shape import read_model
from llamafit.planner.decisions import solve
from llamafit.units import MIB
from tests import support
from tests.lab.hollow import archs
from tests.lab.hollow.blocks import Dims
from tests.lab.hollow.vocab import Vocab
from tests.launch.test_confirm import as_planned, confirmed

FFN = "blk.*.ffn_[udg]*.weight"


def write(path, ffn_type):
    model = archs.llama("Odd", Vocab("llama", 2000), Dims(2, 4096, 14336, 32, 8, 128, 8192))
    model.stored_as("Q4_K_M", {FFN: ffn_type}).write(path)
    return path


def with_type(name, type_name):
    model = support.model(name)
    tensors = (t._replace(type=type_name) if ".ffn_up." in t.name else t for t in model.tensors)
    return replace(model, tensors=tuple(tensors))


@pytest.mark.parametrize(
    ("build", "card", "in_ram_mib"),
    [("debian", "A:24000:8.6", 70), ("debian-vulkan", "Radeon:24000:vulkan", 0)],
)
@pytest.mark.usefixtures("lab")
def test_ternary_weights_are_planned_where_the_server_puts_them(tmp_path, build, card, in_ram_mib):
    line = "flags", write(tmp_path / "a.gguf", Type.TQ1_0), "--server", support.server(build)
    plan = json.loads(support.run(*line, "--json", before=support.on_cards(card)).stdout)
    assert plan["spilled"] // MIB == in_ram_mib
    assert {i["source"] for i in plan["pools"][0]["items"] if i["kind"] == "weights"} == {
        "measured"
    }
    assert ("no GPU kernel for TQ1_0" in str(plan["warnings"])) == bool(in_ram_mib)


def test_they_get_the_speed_of_the_cpu(cli, tmp_path):
    def speed(ffn_type, *flags):
        path = write(tmp_path / f"{ffn_type.name}.gguf", ffn_type)
        return cli("flags", path, "--gpu", "3090", "--json", *flags).json["speed"]

    ternary, uploaded = speed(Type.TQ1_0), speed(Type.IQ1_S, "-ot", "ffn_(up|down|gate)=CPU")
    assert ternary["generation_tps"] < speed(Type.IQ1_S)["generation_tps"] / 2
    assert ternary["prompt_tps"] < uploaded["prompt_tps"] / 2


@pytest.mark.parametrize(("ffn_type", "has_kernel"), [(Type.TQ1_0, True), (Type.NVFP4, False)])
def test_the_probe_overrules_what_is_assumed_of_the_build(tmp_path, ffn_type, has_kernel):
    path = str(write(tmp_path / "a.gguf", ffn_type))
    inputs = support.inputs(read_model(path, read_local(path).header), support.machine(24), "-c 4k")
    lacking = () if has_kernel else (ffn_type.name,)
    truth = solve(replace(inputs, build=replace(inputs.build, types_without_kernel=lacking)))
    plan = confirmed(inputs, lambda _: as_planned(truth))
    assert plan.measured and not plan.misplaced_bytes
    assert (plan.usage[HOST, "weights"] < 8 * MIB) == has_kernel


@pytest.mark.parametrize(("capability", "converts"), [((8, 6), True), ((8, 9), False)])
def test_fp8_is_converted_before_ada(capability, converts):
    """The card then holds one whole matrix as f16 (llama.cpp's pull request 28413)."""
    machine = support.machine(24)
    device = structs.replace(machine.devices[0], capability=capability)
    machine = structs.replace(machine, devices=(device,))
    plan = solve(support.inputs(with_type("llama-3.1-8b", "F8_E4M3"), machine, "-c 8k -ub 512"))
    assert (plan.usage["CUDA0", "scratch"] > 2 * 4096 * 14336) == converts
