"""`devices --json` and --machine, and the machines that people have reported."""

import json
import os

import pytest

import llamafit
from llamafit.hardware import detect
from llamafit.hardware.machine import Device, Machine, Measurement
from llamafit.hardware.machine_file import anonymise_machine
from llamafit.hardware.nvidia import NvmlCard
from tests import support
from tests.support import zoo

REPORTED = support.ROOT / "tests/data/machines"
RTX = "CUDA0: NVIDIA GeForce RTX 3080 Ti (11909 MiB, 11650 MiB free)"


@pytest.mark.parametrize(
    ("machine", "model", "flags", "used"),
    [
        ("ryzen-igpu-beside-card", "llama-3.1-8b", "-c 8k", {"Vulkan0"}),
        ("two-mi50", "llama-3.3-70b", "-c 8k -ngl 99", {"ROCm0", "ROCm1"}),
        ("strix-halo-carve-out", "llama-3.3-70b", "-c 32k", {"ROCm0"}),
    ],
)
def test_a_reported_machine_fits_its_model(cli, machine, model, flags, used):
    """The files are in format 1, which every later release has to read. Do not write them anew."""
    file = REPORTED / f"{machine}.json"
    plan = cli("flags", zoo(model), *flags.split(), "--machine", file, "--json").json
    items = [item for pool in plan["pools"] for item in pool["items"] if item["kind"] == "kv"]
    assert (plan["spilled"], {item["place"] for item in items}) == (0, used)


def test_the_file_replays_the_plan_with_the_build_and_without_the_server(
    cli, stored_server, tmp_path
):
    server, file = stored_server("cpu-6441", [RTX]), tmp_path / "machine.json"
    line = "flags", zoo("qwen3-30b-a3b"), "-c", "16k", "--json"
    there = cli(*line, "--server", server, "--no-probe").json
    # PowerShell's > writes UTF-16.
    file.write_text(cli("devices", "--json", "--server", server).out, encoding="utf-16")
    os.remove(server)
    here = cli(*line, "--machine", file).json
    assert "--fit" not in here["argv"]
    from_python = llamafit.plan(zoo("qwen3-30b-a3b"), ["-c", "16k"], machine=file)
    assert from_python.argv == here["argv"]
    assert here["argv"][1:] == there["argv"][1:] and here["pools"] == there["pools"]


def test_the_file_has_nothing_private(cli, stored_server, monkeypatch, tmp_path):
    card = NvmlCard("NVIDIA GeForce RTX 3080 Ti", "GPU-5ec2e7", 12 << 30, 11900 << 20)
    monkeypatch.setattr(detect, "read_cards", lambda: [card])
    server = stored_server(devices=[RTX, "RPC0: attic.example:50052 (9000 MiB, 9000 MiB free)"])
    text = cli("devices", "--json", "--server", server).out
    assert "RPC0" in text
    assert not [word for word in ("5ec2e7", "attic", tmp_path.name) if word in text]


def test_what_was_measured_of_a_remote_device_loses_its_address():
    remote = Device("RPC[attic.example:50052]", "", 9 << 30, 9 << 30, "RPC")
    figure = Measurement(remote.name, "driver_bytes", 4e8, 5)
    machine = Machine((remote,), 1 << 34, 1 << 34, listed=(remote.name,), measurements=(figure,))
    assert anonymise_machine(machine).measurements == (figure._replace(place="RPC0"),)


def test_options_apply_on_top_of_the_file(cli):
    line = "devices", "--json", "--machine", REPORTED / "ryzen-igpu-beside-card.json"
    (device,) = cli(*line, "--vram", "8G").json["devices"]
    assert (device["name"], device["available"]) == ("Vulkan0", 8 << 30)
    both = cli(*line, "--discrete", "vulkan1").json["devices"]
    assert [device["evidence"]["source"] for device in both] == ["catalogue", "given"]
    assert cli(*line, "--discrete", "CUDA0").is_error(2, "--discrete", "Vulkan0, Vulkan1")
    assert cli(*line, "--discrete", "Vulkan0", "--integrated", "Vulkan0").is_error(2, "both")
    assert cli(*line, "--gpu", "8G").is_error(2, "different machines")
    assert cli("serve", zoo("tiny-dense"), *line[2:]).is_error(2, "--machine", "pretend")


@pytest.mark.parametrize(
    ("path", "value", "phrase"),
    [
        ("format", 2, "Update llamafit"),
        ("format", None, "is not what"),
        ("machine", [], "damaged"),
        ("machine.ram_bytes", "lots", "ram_bytes"),
        ("machine.ram_bytes", -1, "ram_bytes"),
        ("machine.assumptions.ram_gbps", 0, "ram_gbps"),
        ("machine.assumptions.ram_gbps", float("nan"), "ram_gbps"),
        ("machine.listed", ["ROCm0"], "listed"),
        ("build.default_ubatch", 0, "default_ubatch"),
    ],
)
def test_a_damaged_file_gets_a_short_error(cli, tmp_path, path, value, phrase):
    whole = json.loads((REPORTED / "two-mi50.json").read_text())
    *above, key = ["machine_file", *path.split(".")]
    fields = whole
    for name in above:
        fields = fields[name]
    fields[key] = value
    (file := tmp_path / "machine.json").write_text(json.dumps(whole))
    assert cli("devices", "--machine", file).is_error(2, "--machine", phrase)


def test_what_is_no_machine_file(cli, tmp_path):
    assert cli("devices", "--machine", tmp_path / "absent").is_error(2, "cannot read")
    assert cli("devices", "--machine", zoo("tiny-dense")).is_error(2, "not JSON", "devices --json")


def test_a_server_beside_a_machine_file_is_said_to_be_ignored(cli, tmp_path):
    (path := tmp_path / "machine.json").write_text(cli("devices", "--gpu", "8G", "--json").out)
    line = "explain", support.zoo("tiny-dense"), "--machine", path, "--json"
    assert not cli(*line).warnings
    assert "--server is ignored" in cli(*line, "--server", "other").warnings[0]
