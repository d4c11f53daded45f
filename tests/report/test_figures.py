"""Every figure in a reason, an offer or the grid is what the command with those flags gives."""

import os
import random
import re
import shlex

import pytest

from llamafit.units import format_size, parse_tokens
from tests import support
from tests.planner.random_cases import random_line

SEEDS = int(os.environ.get("FIGURE_SEEDS", "10"))  # set it higher for a longer search
MACHINES = ["4060", "3060", "4090", "2x3090", "4090,P40", "'vulkan:7900 XTX'"]
SPEEDS = {"replies": "generation_tps", "prompts": "prompt_tps"}
SETTINGS = {
    r"a context of ([\d,]+)": ("-c", None),
    r"the cache in (\w+)": ("-ctk", None),
    r"(\d+) slots?": ("-np", None),
    r"a micro-batch of (\d+)": ("-ub", "512"),
    r"only (\d+) checkpoints?": ("--ctx-checkpoints", None),
}


def random_words(seed, stored_server):
    rng = random.Random(seed)
    name, flags = random_line(rng, most_settings=1)
    machine = f"--gpu {rng.choice(MACHINES)} --system-ram {rng.choice([16, 32, 128])}G"
    server = stored_server(rng.choice(["debian", "cpu-9222"]))
    return [support.zoo(name), *shlex.split(f"{machine} {flags}"), "--server", server]


def value(plan, flag, default=None):
    argv = plan["argv"]
    return argv[argv.index(flag) + 1] if flag in argv else default


def context_of_one_slot(plan):
    chooses_slots = any(decision["flag"] == "-np" for decision in plan["decisions"])
    return plan["context"] // plan["slots"] if chooses_slots else plan["context"]


def in_ram(plan, kind):
    items = (item for pool in plan["pools"] for item in pool["items"])
    return sum(item["bytes"] for item in items if (item["place"], item["kind"]) == ("host", kind))


def assert_ratio(words, ratio):
    if words == "as fast":
        assert ratio == pytest.approx(1, abs=0.015)
    elif times := re.fullmatch(r"([\d.]+) times as fast", words):
        assert ratio == pytest.approx(float(times[1]), abs=0.06 if ratio < 9.9 else 0.6, rel=0.02)
    else:
        percent, direction = re.fullmatch(r"(\d+)% (faster|slower)", words).groups()
        change = int(percent) / 100 * (1 if direction == "faster" else -1)
        assert ratio == pytest.approx(1 + change, abs=0.015)  # the JSON is rounded too


def assert_phrase(phrase, plan, other):
    """A phrase with a figure that no branch knows fails the test."""
    for pattern, (flag, default) in SETTINGS.items():
        if said := re.fullmatch(pattern, phrase):
            found = context_of_one_slot(other) if flag == "-c" else value(other, flag, default)
            assert said[1].replace(",", "") == str(found)
            return
    if said := re.fullmatch(r"(replies|prompts) (.+)", phrase):
        field = SPEEDS[said[1]]
        assert_ratio(said[2], other["speed"][field] / plan["speed"][field])
    elif said := re.fullmatch(r"(.+) of weights in RAM", phrase):
        assert said[1] == format_size(other["spilled"])
    elif phrase == "no weights in RAM":
        assert other["spilled"] == 0
    elif said := re.fullmatch(r"(.+) of KV cache in RAM", phrase):
        assert said[1] == format_size(in_ram(other, "kv"))
    elif phrase == "no room to save a full conversation":
        assert any("is read again" in warning for warning in other["warnings"])
    elif said := re.fullmatch(r"(.+) of experts read from disk", phrase):
        assert any(said[1] in warning for warning in other["warnings"])
    elif said := re.fullmatch(r"(\d+) GPUs?", phrase):
        cards = other["pools"][:-1]
        assert int(said[1]) == sum(any(i["kind"] == "weights" for i in c["items"]) for c in cards)
    else:
        assert not re.search(r"\d", phrase.replace("Vulkan's 4 GiB", "")), phrase


def phrases(text):
    return re.split(r", (?!past Vulkan)", text)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_reasons_and_offers(cli, stored_server, seed):
    line = random_words(seed, stored_server)
    plan = cli("explain", *line, "--json").json
    for decision in plan["decisions"] if plan["fits"] else ():
        said = re.search(r"With (-[^:,]+)(?:: |, )(.+?)\.(?: |$)", decision["reason"])
        if not said:
            continue
        other = cli("explain", *line, *said[1].split(), "--json").json
        assert other["fits"] == (said[2] != "it does not fit"), decision
        if said[2] == "it is about as fast":
            assert_ratio("as fast", other["speed"]["turn_seconds"] / plan["speed"]["turn_seconds"])
        for phrase in phrases(said[2]):
            assert_phrase(phrase, plan, other)
    for offer in plan["offers"]:
        other = cli(*offer["argv"][1:]).json
        assert (offer["context"], offer["speed"]) == (other["context"], other["speed"])
        gain, effects = re.search(r"would be about (.+?)(?: \((.+)\))?\.$", offer["why"]).groups()
        assert_ratio(gain, plan["speed"]["turn_seconds"] / other["speed"]["turn_seconds"])
        for phrase in phrases(effects) if effects else ():
            assert_phrase(phrase, plan, other)


def grid_of(screen):
    """The cells by context, slots and cache type, each with whether it is marked as this plan."""
    text = screen.partition("Other contexts and cache types\n")[2].partition("\n\n")[0]
    types, *rows, _legend = text.splitlines()
    cells = {}
    for row in rows:
        label, rest = re.fullmatch(r" *(?:(?:\d+ × )?)(\S+) (.*)", row).groups()
        streams = int(row.split()[0]) if "×" in row else 1
        found = re.findall(r"(\*?) *(does not fit|\S+ (?:GPU|CPU|\S+ .iB in RAM))", rest)
        for kind, (mark, cell) in zip(types.split(), found, strict=True):
            cells[streams * parse_tokens(label), streams, kind] = bool(mark), cell
    return cells


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_the_grid(cli, stored_server, monkeypatch, seed):
    monkeypatch.setenv("COLUMNS", "200")
    line = random_words(seed, stored_server)
    cells = grid_of(cli("explain", *line, "--details").out)
    marked = [key for key, (is_marked, _) in cells.items() if is_marked]
    for key in {*marked, *random.Random(seed).sample(sorted(cells), 2)}:
        context, streams, kind = key
        flags = ["-c", context, "-ctk", kind, "-ctv", kind, *(["-np", streams] * (streams > 1))]
        again = cli("explain", *line, *flags, "--details")
        cell = cells[key][1]
        assert (again.status == 3) == (cell == "does not fit")
        if again.status == 0:
            assert grid_of(again.out)[key] == (True, cell)
