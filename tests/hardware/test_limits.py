"""What the system lets a process use: cores, locked memory, ZFS's cache and Windows' commit."""

import json
import os

import psutil
import pytest
from msgspec import structs

from llamafit.hardware import detect
from llamafit.hardware import ram as host
from llamafit.hardware.cpu import Cpu, read_cpu
from llamafit.hardware.ram import Ram
from llamafit.multi.joint_plan import ModelsAtOnce, plan_together
from llamafit.multi.pools import SharedPools
from llamafit.planner.decisions import solve
from llamafit.units import GIB, MIB
from tests import stored_builds, support
from tests.support import zoo

V2, V1 = {"proc/self/cgroup": "0::/a/b"}, {"proc/self/cgroup": "3:cpu,cpuacct:/a"}


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("mask", "files", "cores", "server_threads"),
    [
        (range(16), V2 | {"sys/fs/cgroup/a/cpu.max": "max 100000"}, 8, 8),
        (range(16), V2 | {"sys/fs/cgroup/a/cpu.max": "250000 100000"}, 2, 8),
        (range(16), V2 | {"sys/fs/cgroup/a/b/cpu.max": "50000 100000"}, 1, 8),
        (
            range(16),
            V1
            | {"sys/fs/cgroup/cpu/a/cpu.cfs_quota_us": 400000}
            | {"sys/fs/cgroup/cpu/a/cpu.cfs_period_us": 100000},
            4,
            8,
        ),
        ([0, 1, 8, 9], {}, 2, 8),  # two threads of each of two cores
        (range(16), {"sys/devices/cpu_core/cpus": "0-3,8-11"}, 8, 4),
    ],
)
def test_cores_are_counted_within_the_mask_and_the_quota(
    tmp_path, monkeypatch, mask, files, cores, server_threads
):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write(tmp_path, files | {siblings.format(n): f"{n % 8},{n % 8 + 8}" for n in range(16)})
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: list(mask), raising=False)
    assert read_cpu(tmp_path)[:2] == (cores, server_threads)


@pytest.mark.parametrize(
    ("performance", "smt", "cpus", "mask", "threads"),
    [
        pytest.param("0-7", False, 20, range(20), "8", id="Arrow Lake, issue 28625"),
        pytest.param("0-3", False, 8, range(8), "4", id="Lunar Lake"),
        pytest.param("0-1,10-13,22-23", False, 24, range(24), "8", id="interleaved"),
        pytest.param("0-7", False, 20, range(8, 20), None, id="only efficiency cores"),
        pytest.param("0-7", False, 20, range(3), "3", id="a mask"),
        pytest.param("0-15", True, 24, range(14, 20), "5", id="a mask over both kinds"),
        pytest.param("0-15", True, 24, range(24), None, id="Alder Lake"),
    ],
)
def test_a_hybrid_chip_gets_a_thread_for_each_performance_core(
    cli, tmp_path, monkeypatch, performance, smt, cpus, mask, threads
):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {siblings.format(n): n - n % 2 if smt and n < 16 else n for n in range(cpus)}
    write(tmp_path, cores | {"sys/devices/cpu_core/cpus": performance})
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: len(set(cores.values())))
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: list(mask), raising=False)
    monkeypatch.setattr(detect, "read_cpu", lambda: read_cpu(tmp_path))
    result = cli("explain", zoo("tiny-dense"), "--json")
    assert (result.value("-t") if "-t" in result.json["argv"] else None) == threads
    assert cli("explain", zoo("tiny-dense"), "-t", "2", "--json").json["argv"].count("-t") == 1


def test_taskset_gives_one_thread(lab):
    def argv(*flags):
        words = "flags", zoo("tiny-dense"), "--server", support.server("debian"), "--json"
        one_cpu = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
        return json.loads(support.run(*words, *flags, before=one_cpu).stdout)["argv"]

    assert ("-t 1 " in " ".join(argv())) == (psutil.cpu_count(logical=False) > 1)
    assert argv("-t", "2").count("-t") == 1 and "-t" not in argv("--gpu", "3090")


def test_numa_nodes_count_only_within_the_mask(tmp_path, monkeypatch):
    node = "sys/devices/system/node/node{}/cpulist"
    write(tmp_path, {node.format(0): "0-3", node.format(1): "4-7", node.format(2): ""})
    for mask, nodes in ((range(8), 2), (range(4), 1)):
        monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _, m=mask: m, raising=False)
        assert read_cpu(tmp_path).numa_nodes == nodes


@pytest.mark.parametrize(
    ("flags", "phrase", "is_warned"),
    [
        ("", "--numa distribute", True),
        ("--numa isolate", "NUMA", False),
        ("--gpu 4G", "NUMA", False),
        ("--mlock", "MEMLOCK limit is 8 MiB", True),
        ("--load-mode mmap+mlock", "MEMLOCK", True),
        ("", "MEMLOCK", False),
    ],
)
def test_numa_and_mlock_are_warned_of(cli, monkeypatch, flags, phrase, is_warned):
    monkeypatch.setattr(detect, "read_cpu", lambda: Cpu(8, 8, 16, numa_nodes=2))
    monkeypatch.setattr(detect, "lockable_bytes", lambda: 8 * MIB)
    warnings = cli("explain", zoo("llama-3.1-8b"), "--json", *flags.split()).json["warnings"]
    assert any(phrase in warning for warning in warnings) == is_warned


@pytest.mark.parametrize(("capabilities", "limit"), [("a80425fb", 8 * MIB), ("1ffffffffff", None)])
@support.not_on_windows("there is no such limit")
def test_only_the_capability_lifts_the_memlock_limit(tmp_path, monkeypatch, capabilities, limit):
    write(tmp_path, {"proc/self/status": f"Name:\tx\nCapEff:\t{capabilities}"})  # Docker's, root's
    monkeypatch.setattr("resource.getrlimit", lambda _: (8 * MIB, 8 * MIB))
    assert host.lockable_bytes(tmp_path) == limit


def test_zfs_gives_its_cache_back(tmp_path, monkeypatch):
    memory = psutil.virtual_memory()._replace(total=100 * GIB, available=30 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    rows = f"13 1 0x01 123 33456 1 2\nname type data\nc_min 4 {3 * GIB}\nsize 4 {50 * GIB}"
    write(tmp_path, {"proc/spl/kstat/zfs/arcstats": rows})
    assert host.detect_ram(tmp_path, "linux").usable_bytes == (30 + 47 - 8) * GIB


def test_the_commit_limit_counts_vram_and_no_mapped_file():
    def plan(commit_gib):
        machine = support.machine(12, commit_bytes=commit_gib * GIB, system="windows")
        return solve(support.inputs("qwen3-30b-a3b", machine, "-c 8k"))

    tight = plan(13)  # the file alone has 17.3 GiB
    assert tight.fits and tight.limits.cache_ram_mib < 2048 < plan(64).limits.cache_ram_mib
    assert not plan(8).gpu_layers  # the card's 12 GiB would not fit, so it stays empty
    assert not plan(1).fits


def test_a_routers_models_share_the_commit_limit():
    machine = support.machine(24, commit_bytes=16 * GIB, system="windows")
    models = {name: support.inputs("llama-3.1-8b", machine) for name in "ab"}
    joint = plan_together(
        models, SharedPools(machine), ModelsAtOnce(2, 2), lambda _, *search: solve(*search)
    )
    assert len(joint.plans) == 2
    items = [item for plan in joint.plans.values() for pool in plan.pools for item in pool.items]
    unmapped = [item for item in items if (item.place, item.kind) != ("host", "weights")]
    assert 14 * GIB < sum(item.size_bytes for item in unmapped) <= 16 * GIB


def test_a_refusal_names_the_commit_limit(cli, monkeypatch):
    ram = Ram(64 * GIB, 56 * GIB, commit_bytes=2 * GIB)
    monkeypatch.setattr(detect, "detect_ram", lambda: ram)
    words = "explain", zoo("llama-3.1-8b"), "-c", "64k", "--json"
    assert "Enlarge the page file" in cli(*words).json["refusal"]
    assert cli(*words, "--ram", "40G").json["fits"] and cli(*words, "--gpu", "24G").json["fits"]


def test_a_router_on_a_mac_leaves_a_quarter_of_the_ram():
    def joint(machine):
        names = "llama-3.1-8b", "gemma-3-12b", "gpt-oss-20b", "qwen3-30b-a3b", "qwen3.5-27b"
        build = stored_builds.capabilities("debian")
        models = {name: support.inputs(name, machine, "", build) for name in names}
        return plan_together(
            models, SharedPools(machine), ModelsAtOnce(1, 4), lambda _, *search: solve(*search)
        )

    mac = support.machine(52, ram_gib=58)
    mac = structs.replace(
        mac, devices=(structs.replace(mac.devices[0], backend="Metal", integrated=True),)
    )
    shared = joint(mac)
    assert shared.count == 2 and shared.peak_bytes("host") < 0.8 * 58 * GIB
    assert joint(structs.replace(mac, ram_given=True)).count == 3


@pytest.mark.parametrize(
    ("kind", "size"), [("router", "64G"), ("router", "128G"), ("llama-swap", "96G")]
)
def test_no_config_for_a_mac_fills_its_ram(cli, kind, size):
    names = "llama-3.2-1b", "llama-3.1-8b", "gemma-3-12b", "gpt-oss-20b", "qwen3-32b"
    config = cli("config", kind, *map(zoo, names), "--unified", size, "--json").json
    takes = {model["name"]: model["takes"][0]["bytes"] for model in config["models"]}
    sets = [sum(takes[name] for name in names) for names in config["sets"] or ()]
    (ram,) = config["pools"]
    assert len(takes) == 5 and max(ram["planned"], *sets, 0) < 0.8 * int(size[:-1]) * GIB


def test_a_thread_for_every_cpu_is_too_many_under_a_quota(cli, monkeypatch):
    words = "explain", zoo("tiny-dense"), "-t", "-1", "--json"
    assert not any("-t -1" in warning for warning in cli(*words).json["warnings"])
    monkeypatch.setattr(detect, "read_cpu", lambda: Cpu(2, 8, 16))
    assert any("Give -t 2" in warning for warning in cli(*words).json["warnings"])
