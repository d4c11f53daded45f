"""The choices and limits of docs/planning.md, one by one, on pretend machines."""

import re
import shlex

import pytest

from llamafit.launch.flags import chosen_arguments
from llamafit.llamacpp.settings import Settings
from llamafit.planner.decisions import solve
from llamafit.units import GIB, MIB
from tests import support
from tests.lab.hollow.writer import write_file
from tests.support import zoo


@pytest.fixture
def plan(cli):
    return lambda name, flags: cli("explain", zoo(name), "--json", *shlex.split(flags))


def items(result, pool, kind):
    (found,) = (p for p in result.json["pools"] if p["name"] == pool)
    return sum(item["bytes"] for item in found["items"] if item["kind"] == kind)


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("llama-3.1-8b", "--gpu 24G", "-c 131072 -ctk f16 -ngl all -np 1"),
        ("llama-3.1-8b", "--gpu 8G -c 32k", "-ctk q8_0 -ctv q8_0 -ngl all"),
        ("llama-3.1-8b", "--gpu 24G -ctk q4_0", "-ctv q4_0"),
        ("llama-3.1-8b", "--gpu 24G -ctv q8_0", "-ctk q8_0 -fa on"),
        ("llama-3.1-8b", "--gpu 24G -ctk q8_0 -fa off", "-ctv f16"),
        ("llama-3.1-8b", "--gpu 24G --gpu 24G -ngl 0", "--device CUDA0"),
        ("llama-3.1-8b", "--gpu 24G -no-kvu", "-np 1"),
        ("llama-3.1-8b", "--gpu 24G --gpu 4G -c 8k", "--device CUDA0"),
        ("llama-3.1-8b", "--gpu 400M -c 8k", "--device none -ngl 0"),
        ("gemma-4-26b-a4b", "--gpu 18G -c 128k", "-ctk f16"),
        ("gemma-3-12b", "--gpu 24G -c 32k --ram 4G", "-np 1"),
        ("llama-3.1-8b", "--gpu 24G -c 32k --ram 600M", "--cache-ram 0"),
    ],
)
def test_choices(plan, name, flags, expected):
    result, words = plan(name, flags), expected.split()
    assert result.status == 0
    assert [result.value(flag) for flag in words[::2]] == words[1::2]


def test_an_automatic_context_stays_on_the_gpu_and_leaves_room_to_open_it(plan):
    result = plan("llama-3.1-8b", "--gpu 12G").json
    card = result["pools"][0]
    assert result["context"] % 1024 == 0 and result["spilled"] == 0
    # A CUDA context takes about 300 MiB, and 1,024 more tokens would take 128.
    assert 300 * MIB <= card["available"] - card["planned"] - card["margin"] < 440 * MIB


def test_with_a_margin_an_automatic_context_is_the_largest_that_stays_on_the_gpu(plan):
    line = "--gpu 12G --margin 128M -ctk f16 -ub 512"
    context = plan("llama-3.1-8b", line).json["context"]
    assert plan("llama-3.1-8b", f"{line} -c {context}").json["spilled"] == 0
    assert plan("llama-3.1-8b", f"{line} -c {context + 1024}").json["spilled"] > 0


def test_an_automatic_context_in_shared_ram_takes_half_of_what_is_left(plan):
    result = plan("llama-3.1-8b", "--unified 24G --ram 20G --cache-ram 0")
    left = 20 * GIB - items(result, "host", "weights")
    assert [pool["name"] for pool in result.json["pools"]] == ["host"]
    assert 0.4 * left < items(result, "host", "kv") <= 0.5 * left


def test_experts_leave_first_then_ffn_tensors_then_layers():
    seen = []
    for tenths in [800, 240, *range(80, 20, -1)]:
        machine = support.machine(tenths / 10, ram_gib=128)
        placement = solve(support.inputs("glm-4.5-air", machine, "-c 4096 -ctk f16")).placement
        kinds = {piece.expert for piece in placement.moved}
        seen.append((True in kinds, False in kinds, placement.first > 0))
    experts, dense, layers = (column.index(True) for column in zip(*seen, strict=True))
    assert 0 < experts < dense < layers


@pytest.mark.parametrize("card_gib", [n / 8 for n in range(24, 56)])
def test_the_override_flag_moves_exactly_the_planned_tensors(card_gib):
    plan = solve(support.inputs("gpt-oss-20b", support.machine(card_gib), "-c 4096"))
    (words,) = (a.words for a in chosen_arguments(plan) if a.setting == Settings.override_tensor)
    rules = support.arguments(words)[0].value
    names = [t.name for t in plan.inputs.model.tensors]
    planned = tuple(f"blk.{piece.layer}.{piece.stem}." for piece in plan.placement.moved)
    matched = [name for name in names if any(re.search(rule.pattern, name) for rule in rules)]
    assert matched == [name for name in names if name.startswith(planned)]
    assert (words[0] == "-ot") or len(planned) % 3 == 0


def test_gpu_only_shrinks_or_refuses(plan):
    shrunk = plan("llama-3.1-8b", "--gpu 5.7G --gpu-only").json
    assert shrunk["fits"] and shrunk["spilled"] == 0 and shrunk["context"] < 8192
    assert plan("llama-3.1-8b", "--gpu 4G --gpu-only").status == 3


def test_experts_may_page_from_disk_if_they_are_mapped(plan):
    paging = plan("gpt-oss-120b", "--gpu 4G -c 8k")
    assert paging.status == 0 and "from disk" in " ".join(paging.json["warnings"])
    limited = plan("gpt-oss-120b", "--gpu 4G -c 8k --ram 40G").json
    assert limited["fits"] and limited["pools"][-1]["planned"] <= 40 << 30
    assert plan("gpt-oss-120b", "--gpu 4G -c 8k --no-mmap").status == 3


def test_fit_target_is_the_margin_and_fit_ctx_the_floor(plan):
    assert plan("llama-3.1-8b", "--gpu 12G -fitt 2048").json["pools"][0]["margin"] == 2048 * MIB
    assert plan("llama-3.1-8b", "--gpu 8G -fitc 65536").json["context"] >= 65536


@pytest.mark.parametrize(
    "flags",
    [
        "--gpu 8G -c 128k -ctk f16 --gpu-only",
        "--gpu 8G -c 8k --ram 100M",
        "--gpu 12G --users 8:32k --gpu-only",
        "--gpu 2G -ngl 99 -c 64k -np 2 --cache-ram 8192 --ram 8G",
    ],
)
def test_every_suggested_command_fits(cli, plan, flags):
    refusal = plan("llama-3.1-8b", flags)
    assert refusal.status == 3 and "short by" in refusal.json["refusal"]
    assert refusal.json["suggestions"]
    for suggestion in refusal.json["suggestions"]:
        assert cli(*suggestion["argv"][1:]).json["fits"], suggestion


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("-ctk q8_0 -ctv q4_0", "attention on the CPU"),
        ("-c 200000", "past the 131,072 tokens"),
        ("--cache-ram -1", "no limit in bytes"),
    ],
)
def test_user_settings_that_go_badly(plan, stored_server, flags, warning):
    result = plan("llama-3.1-8b", f"--gpu 48G {flags} --server {stored_server('cpu-9222')}")
    assert warning in " ".join(result.warnings)


def test_addons_are_counted_where_they_land(plan):
    # llama.cpp logs 80 MiB for this adapter, and 815 + 121 MiB for this projector.
    lora = plan("llama-3.1-8b", f"--gpu 24G -ngl 17 --lora {zoo('llama-3.1-8b-lora')}")
    assert items(lora, "host", "lora") == 40 * MIB < items(lora, "CUDA0", "lora")
    vision = f"-c 8k --mmproj {zoo('gemma-3-12b-mmproj')}"
    assert (
        936 < items(plan("gemma-3-12b", f"--gpu 24G {vision}"), "CUDA0", "projector") / MIB < 1050
    )
    tight = plan("gemma-3-12b", f"--gpu 9.2G {vision}")
    assert "--no-mmproj-offload" in tight.json["argv"] and tight.json["spilled"] == 0
    assert items(tight, "host", "projector") > 936 * MIB


def test_a_draft_has_its_own_cache(plan):
    result = plan("llama-3.1-8b", f"--gpu 24G -c 32k -np 1 -md {zoo('llama-3.2-1b')}")
    assert items(result, "CUDA0", "draft") > (762 + 1024 + 96) * MIB  # as llama.cpp logs it


def test_each_slot_gets_a_useful_context_or_a_warning(cli, plan):
    assert plan("llama-3.1-8b", "--gpu 8G -np 8").json["context"] >= 8 * 4096
    screen = cli("explain", zoo("llama-3.1-8b"), "--gpu", "6G", "-np", "8", "--gpu-only").out
    tokens = re.search(r"8 × ([\d,]+) tokens", screen)[1]
    assert f"Each slot gets only {tokens} tokens" in screen


@pytest.mark.parametrize("only_one", ["--device CUDA1", "-sm none -mg 1"])
def test_addons_on_a_card_that_the_model_does_not_use(plan, stored_server, only_one):
    machine = f"--gpu 12G,12G -c 8k {only_one} --server {stored_server('cpu-9222')}"
    draft = plan("llama-3.1-8b", f"{machine} -md {zoo('llama-3.2-1b')} -devd CUDA0")
    assert items(draft, "CUDA0", "draft") > 762 * MIB and not items(draft, "CUDA0", "weights")
    vision = f"{machine} --mmproj {zoo('gemma-3-12b-mmproj')}"
    assert "--no-mmproj-offload" in plan("gemma-3-12b", vision).json["argv"]
    given = plan("gemma-3-12b", f"{vision} --mmproj-offload")
    assert items(given, "CUDA0", "projector") and "--mmproj-offload" in given.json["argv"]


def test_posix_classes_in_an_override(plan):
    lines = (f"--gpu 24G -c 8k -ot 'blk\\.{digit}\\.ffn=CPU'" for digit in ("[[:digit:]]", "[0-9]"))
    posix, plain = (plan("llama-3.1-8b", line).json["spilled"] for line in lines)
    assert posix == plain > 0


def test_control_vectors_follow_their_blocks(plan, tmp_path):
    path = write_file(tmp_path / "vector.gguf", {"general.architecture": "controlvector"}, [])
    flags = f"--gpu 24G -ngl 17 --control-vector-scaled {path.as_posix()}:0.5"
    result = plan("llama-3.1-8b", flags)
    assert items(result, "host", "lora") == 16 * 4096 * 4  # llama.cpp keeps one f32 vector a block
    assert plan("llama-3.1-8b", "--control-vector gone.gguf").is_error(2, "gone.gguf")


def test_a_draft_inherits_the_full_window(plan):
    line = f"--gpu 80G -c 32k -np 1 -ctk f16 --swa-full -md {zoo('gemma-3-12b')}"
    # llama.cpp logs 12,288 MiB for this cache with --swa-full, and 6.79 GiB of weights.
    assert items(plan("gemma-3-12b", line), "CUDA0", "draft") > (12288 + 6900) * MIB


def test_a_projector_loses_flash_attention_with_its_model(plan):
    line = f"--gpu 48G -c 8k --mmproj {zoo('gemma-3-12b-mmproj')}"
    odd_heads = "--override-kv gemma3.attention.key_length=int:160"
    chosen, given = (
        plan("gemma-3-12b", f"{line} {odd_heads}"),
        plan("gemma-3-12b", f"{line} -fa off"),
    )
    assert chosen.value("-fa") == "off"
    assert items(chosen, "CUDA0", "projector") == items(given, "CUDA0", "projector")


@pytest.mark.parametrize(
    ("cards", "reason"), [("4G,700M", "no room for a layer"), ("24G,4G", "faster without")]
)
def test_why_a_card_is_left_out(plan, cards, reason):
    decisions = plan("llama-3.1-8b", f"--gpu {cards} -c 8k").json["decisions"]
    assert reason in next(d["reason"] for d in decisions if d["flag"] == "--device")


def test_the_users_own_override_gets_the_buffers_of_merged_experts(plan):
    result = plan("gemma-4-26b-a4b", "--gpu 3060 --gpu 3060 -c 32k -ub 1024 -ts 1,1 --cpu-moe")
    assert items(result, "CUDA0", "compute") >= 572 * MIB  # as build 11669 reports it
