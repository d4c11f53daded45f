"""The choices that follow from the time of a turn, and the room that a plan leaves."""

import re
import shlex
from dataclasses import replace

import pytest
from msgspec import structs

from llamafit.launch.flags import chosen_arguments
from llamafit.llamacpp.settings import Settings
from llamafit.planner.decisions import solve
from llamafit.turn import Turn, parse_turn, parse_users
from llamafit.units import GIB
from tests import stored_builds, support
from tests.support import zoo

EXPERTS_IN_RAM = "gpt-oss-120b", "--gpu 3090 --system-ram 128G -c 32k"


@pytest.fixture
def plan(cli):
    def run(name, flags, more=""):
        return cli("explain", zoo(name), "--json", *shlex.split(f"{flags} {more}"))

    return run


def reason(result, flag):
    return next(d["reason"] for d in result.json["decisions"] if d["flag"] == flag)


def in_ram(result, *kinds):
    return sum(i["bytes"] for i in result.json["pools"][-1]["items"] if i["kind"] in kinds)


def test_experts_in_ram_get_a_large_micro_batch_and_are_pinned(stored_server, plan):
    result = plan(*EXPERTS_IN_RAM, f"--server {stored_server('debian')}")
    assert (result.value("-ub"), result.value("-b")) == ("4096", "4096")
    assert re.search(r"With -ub 512: .* prompts \d+% slower", reason(result, "-ub"))
    assert result.value("--load-mode") == "none"
    assert "a slower start" in reason(result, "--load-mode")


def test_with_no_server_the_plan_is_the_newest_builds_and_says_so(cli, plan, stored_server):
    name, flags = EXPERTS_IN_RAM
    assumed, newest = plan(name, flags), plan(name, f"{flags} --server {stored_server('later')}")
    assert assumed.json["argv"][1:] == newest.json["argv"][1:]
    assert assumed.value("--load-mode") == "none"
    assert "llama.cpp's build 12833" in cli("flags", zoo(name), *flags.split()).err


def test_an_older_build_gets_its_own_flag_for_pinned_ram(stored_server, plan):
    argv = plan(*EXPERTS_IN_RAM, f"--server {stored_server('cpu-9222')}").json["argv"]
    assert "--no-mmap" in argv and "--load-mode" not in argv


@pytest.mark.parametrize("more", ["--mmap", "--mlock", "--ram 46G", "--turn 16:2000"])
def test_what_keeps_the_weights_mapped(stored_server, plan, more):
    result = plan(*EXPERTS_IN_RAM, f"--server {stored_server('cpu-9222')} {more}")
    assert result.status == 0 and "--no-mmap" not in result.json["argv"]


def test_nothing_is_pinned_on_windows():
    build = stored_builds.capabilities("debian")
    inputs = support.inputs("qwen3-30b-a3b", support.machine(8), "-c 8k", build)
    windows = replace(inputs, machine=structs.replace(inputs.machine, system="windows"))
    assert solve(inputs).candidate.pinned_weights and not solve(windows).candidate.pinned_weights


def test_a_short_prompt_and_a_fully_offloaded_model_keep_the_usual_micro_batch(plan):
    assert "-ub" not in plan(*EXPERTS_IN_RAM, "--turn 200:1000").json["argv"]
    assert "-ub" not in plan("llama-3.1-8b", "--gpu 3090").json["argv"]


def test_the_users_batch_bounds_the_micro_batch_and_ours_follows_it(plan):
    assert plan(*EXPERTS_IN_RAM, "-b 1024").value("-ub") == "1024"
    assert plan(*EXPERTS_IN_RAM, "-ub 8192").value("-b") == "8192"
    warnings = plan(*EXPERTS_IN_RAM, "-ub 4096 -b 1024").json["warnings"]
    assert "lowers it to 1024" in " ".join(warnings)


def test_a_smaller_micro_batch_keeps_a_model_on_its_card(plan):
    result = plan("llama-3.2-1b", "--gpu 6G -c 65536 -fa off")
    assert (result.value("-ub"), result.json["spilled"]) == ("128", 0)


def test_the_card_with_the_best_link_comes_first():
    machine = support.machine(8, 8)
    slow, fast = (
        structs.replace(d, link_gbps=gbps) for d, gbps in zip(machine.devices, (3, 25), strict=True)
    )
    machine = structs.replace(machine, devices=(slow, fast))

    def devices(name):
        chosen = chosen_arguments(solve(support.inputs(name, machine, "-c 8k")))
        return [argument.words[1] for argument in chosen if argument.setting == Settings.devices]

    assert devices("gpt-oss-120b") == ["CUDA1,CUDA0"]
    assert devices("gemma-3-12b") == []  # nothing is uploaded, so the order stays


def test_two_known_cards_share_a_model_as_a_pipeline(plan):
    counts = plan("llama-3.1-8b", "--gpu 2x3090 -c 8k").value("--tensor-split").split(",")
    assert abs(int(counts[0]) - int(counts[1])) <= 3


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3.6-27b-mtp", "--gpu 24G --spec-type draft-mtp"),
        ("qwen3.5-27b", "--gpu 20G"),
        ("gemma-3-12b", "--gpu 12G"),
    ],
)
def test_automatic_slots_cost_a_tenth_of_the_context_at_most(plan, name, flags):
    assert plan(name, flags).json["context"] >= 0.9 * plan(name, flags, "-np 1").json["context"]


def test_a_drafts_cache_is_quantized_before_the_models(plan):
    result = plan("llama-3.1-8b", f"--gpu 13G -c 32k -np 1 -md {zoo('qwen3-0.6b')}")
    assert (result.value("-ctk"), result.value("-ctkd"), result.json["spilled"]) == (
        "f16",
        "q8_0",
        0,
    )


def test_users_each_get_their_own_context(plan):
    result = plan("llama-3.1-8b", "--gpu 24G --users 8:16k")
    assert (result.value("-np"), result.value("-c")) == ("8", "131072")
    assert "-kvu" not in result.json["argv"]
    assert plan("llama-3.1-8b", "--gpu 12G --users 8").json["context"] >= 8 * 8192
    assert "all fail" in reason(plan("llama-3.1-8b", "--gpu 24G --embeddings"), "-kvu")


@pytest.mark.parametrize("clash", ["-np 2", "-c 8k", "-kvu"])
def test_users_against_a_flag_that_says_otherwise(plan, clash):
    assert plan("llama-3.1-8b", "--users 8:16k", clash).is_error(2, "--users", clash.split()[0])


@pytest.mark.parametrize(("turn", "tokens"), [("24k:1k@0", 25600), ("4096:512@8192", 12800)])
def test_an_automatic_context_has_room_for_the_turn_that_was_given(plan, turn, tokens):
    assert plan("qwen3-32b", "--gpu 3090:20G").json["context"] < tokens
    assert plan("qwen3-32b", f"--gpu 3090:20G --turn {turn}").json["context"] >= tokens


def test_turns_and_users_as_people_type_them():
    assert parse_turn("4k:512@32k") == Turn(4096, 512, 32768)
    assert parse_turn("1,000:0") == Turn(1000, 0, 8192)
    assert parse_users("8:16k") == (8, 16384)
    assert Turn().within(8192) == Turn(4096, 512, 3584)
    assert Turn().within(2304) == Turn(2048, 256, 0)
    for parse, texts in (
        (parse_turn, ["", "4096", "0:5", "a:b", "1:2@"]),
        (parse_users, ["0", "8:", "300"]),
    ):
        for text in texts:
            with pytest.raises(ValueError, match="such as"):
                parse(text)


@pytest.mark.parametrize("machine", ["--gpu 24G --system-ram 32G", "--unified metal:32G"])
def test_the_caches_leave_as_much_ram_as_they_take(plan, machine):
    result = plan("llama-3.1-8b", machine, "-c 32k -np 1")
    ram, caches = result.json["pools"][-1], in_ram(result, "checkpoints", "prompt_cache")
    assert GIB < caches <= ram["available"] - ram["planned"]


def test_with_a_budget_the_caches_may_fill_it(plan):
    ram = plan("gemma-3-12b", "--gpu 24G --ram 24G -c 32k").json["pools"][-1]
    assert ram["planned"] > 0.85 * ram["available"]


@pytest.mark.parametrize(
    ("name", "flag"), [("qwen3-0.6b", "--reranking"), ("nomic-embed-text-v1.5", "--embeddings")]
)
def test_a_model_that_only_embeds_or_reranks_gets_no_caches(plan, name, flag):
    result = plan(name, "--gpu 24G", flag)
    assert result.value("--cache-ram") == "0" and in_ram(result, "checkpoints", "prompt_cache") == 0


def test_users_who_would_get_little_are_refused_with_ways_out(cli, plan):
    refusal = plan("llama-3.1-8b", "--ram 7G --users 16")
    assert refusal.status == 3
    users = [way["argv"][way["argv"].index("--users") + 1] for way in refusal.json["suggestions"]]
    assert re.fullmatch(r"16:\d+", users[0]) and int(users[1]) < 16
    for way in refusal.json["suggestions"]:
        assert cli(*way["argv"][1:]).json["fits"], way


def test_a_budget_above_what_is_free_calls_it_ram(plan):
    warnings = plan("gpt-oss-120b", "--ram 200G -c 128k").json["warnings"]
    assert any("more than is free: RAM has" in warning for warning in warnings)


def test_with_split_tensors_the_cpu_does_the_work_of_the_weights_in_ram(plan):
    flags = "--gpu 2x3090 --system-ram 128G -c 8k -ub 512 -sm tensor"
    left_open, said = (plan("gpt-oss-120b", flags, more).json for more in ("", "--no-op-offload"))
    assert left_open["spilled"]
    assert (left_open["pools"], left_open["speed"]) == (said["pools"], said["speed"])


def test_an_automatic_context_never_fills_a_mac(plan):
    (ram,) = plan("qwen3.6-27b-mtp", '--unified "M4 Max:64G"').json["pools"]
    assert ram["planned"] < 0.88 * ram["available"]


def test_no_ram_is_said_to_be_left_when_it_is_full(plan, stored_server):
    flags = "-c 64k -np 1 --turn 16k:1k@32k --gpu 3060:12.4G --system-ram 24G"
    flags += f" --server {stored_server('cpu-9222')}"
    assert "has no room to" in reason(plan("qwen3-30b-a3b", flags), "--cache-ram")


def test_slots_that_cost_little_speed_are_not_said_to_lose_for_it(plan):
    result = plan("qwen3.8-flash-next", "--gpu 5090 --system-ram 96G")
    assert int(result.value("-np")) < 4 and "slower" not in reason(result, "-np")
