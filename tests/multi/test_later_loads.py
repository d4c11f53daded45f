"""A router's models load long after the plan: where the stock router loads one, ours does too."""

import contextlib
import json
import subprocess
import sys
from urllib.error import HTTPError

import pytest

from llamafit.units import MIB
from tests import support
from tests.support import read_preset, zoo

CARD = "RTX 3050:4096:8.6:late=256"
# Holds argv[1] MiB of the first card, its driver context included, until its input ends.
OTHER_PROGRAM = """import ctypes, sys
size = ctypes.c_size_t((int(sys.argv[1]) - 300) << 20)
print(ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), size), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path / "models"


def put(folder, name, model):
    (folder / f"{name}.gguf").unlink(missing_ok=True)
    support.link(folder / f"{name}.gguf", zoo(model))


class Router:
    def __init__(self, served, ledger):
        self.served, self.ledger = served, ledger

    def context_of(self, name):
        """Loads the model."""
        return self.served.call(f"/props?model={name}")["default_generation_settings"]["n_ctx"]

    def answers(self, name):
        body = {"model": name, "prompt": [50] * 3, "n_predict": 1}
        return self.served.call("/completion", body)["tokens_predicted"] == 1

    def reload(self):
        return {m["id"]: m["status"]["args"] for m in self.served.call("/models?reload=1")["data"]}

    def cards(self):
        return json.loads(self.ledger.read_text())["cards"]

    def planned(self):
        plan, _ = json.JSONDecoder().raw_decode("{" + self.served.log.read_text().partition("{")[2])
        return {model["name"]: model for model in plan["models"]}

    @contextlib.contextmanager
    def beside_a_program(self, size_mib):
        argv = [*support.joining(self.ledger), sys.executable, "-c", OTHER_PROGRAM, str(size_mib)]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
            assert program.stdout.readline() == b"0\n"
            yield


@contextlib.contextmanager
def router(side, folder, *line, cards=(CARD,), build="debian"):
    program = [support.server(build)]
    if side == "llamafit":
        program = [*support.LLAMAFIT, "serve", "--json", "--ram", "8G", "--server", *program]
    mapped = ["--load-mode", "mmap"] if build == "debian" else ["--mmap"]
    ledger = folder.parent / "ledger.json"
    argv = [*support.on_cards(*cards, ledger=ledger), *program, *line, *mapped, "--no-warmup"]
    with support.serving(argv, folder.parent) as served:
        assert served.started(), served.log.read_text(errors="replace")[-3000:]
        running = Router(served, ledger)
        yield running
        assert not any(card["failures"] for card in running.cards())


def start_bytes(model):
    """What the plan allocates on each card at the start."""
    cards = (pool["items"] for pool in model["pools"] if pool["name"] != "host")
    return [sum(item["bytes"] for item in items if item["when"] == "start") for items in cards]


@pytest.mark.parametrize("side", ["stock", "llamafit"])
def test_the_folder_changes(lab, folder, side, monkeypatch):
    put(folder, "replaced", "tiny-dense")
    put(folder, "requantized/old", "tiny-dense")
    put(folder, "removed/model", "tiny-dense")
    (folder / "unfinished.gguf").write_bytes(b"GGUF")
    preset = folder.parent / "mine.ini"
    preset.write_text("[*]\nctx-size = 512\n")
    monkeypatch.setenv("LLAMA_ARG_MODELS_DIR", str(folder))
    with router(side, folder, "--models-preset", preset, "--models-max", "1") as running:
        put(folder, "replaced", "tiny-moe")
        (folder / "requantized/old.gguf").unlink()
        (folder / "removed/model.gguf").unlink()
        for name in ("requantized/new", "unfinished", "added", "added-folder/model"):
            put(folder, name, "tiny-dense")
        running.reload()
        with pytest.raises(HTTPError):
            running.answers("removed")
        for name in ("replaced", "requantized", "unfinished", "added", "added-folder"):
            assert running.context_of(name) == 512


@pytest.mark.parametrize("side", ["stock", "llamafit"])
def test_another_program_takes_vram(lab, folder, side):
    """--fit moves the layers of one model, and shortens the context of one that has its own."""
    put(folder, "open", "llama-3.2-1b")
    put(folder, "placed", "llama-3.2-1b")
    preset = folder.parent / "mine.ini"
    preset.write_text("[placed]\nngl = 99\n")
    line = "--models-dir", folder, "--models-preset", preset, "--models-max", "1"
    with router(side, folder, *line, build="cuda-7880") as running, running.beside_a_program(1000):
        contexts = {name: running.context_of(name) for name in ("open", "placed")}
        assert running.answers("placed")
        if side == "llamafit":
            planned = running.planned()
            assert contexts["open"] == planned["open"]["context"]
            assert contexts["placed"] < planned["placed"]["context"]


def test_an_added_model_leaves_room_for_a_planned_one(lab, folder):
    put(folder, "open", "llama-3.2-1b")
    put(folder, "placed", "qwen3-0.6b")
    preset = folder.parent / "mine.ini"
    preset.write_text("[placed]\nngl = 99\n")
    line = "--models-dir", folder, "--models-preset", preset
    with router("llamafit", folder, *line, cards=["RTX 2060:6144:7.5:late=256"]) as running:
        planned = running.planned()
        for name, model in planned.items():  # with the memory as planned, --fit changes nothing
            assert running.context_of(name) == model["context"]
        planned_bytes = sum(start_bytes(model)[0] for model in planned.values())
        taken_bytes = running.cards()[0]["current"]["malloc"]
        assert taken_bytes == pytest.approx(planned_bytes, abs=32 * MIB)
        put(folder, "added", "llama-3.2-1b")
        running.reload()
        assert running.answers("added") and running.answers("open")


@pytest.mark.parametrize(
    ("model", "cards", "within_mib"),
    [
        ("gpt-oss-20b", ["RTX 3070:8192:8.6:blind:used=1000"], 200),  # one tensor of experts
        ("llama-3.1-8b", [CARD], 32),
        ("llama-3.1-8b", [CARD, "RTX 2060:6144:7.5"], 100),
    ],
)
def test_fit_arrives_at_the_plan(lab, folder, model, cards, within_mib):
    put(folder, "chat", model)
    with router("llamafit", folder, "--models-dir", folder, cards=cards) as running:
        planned = running.planned()["chat"]
        assert {"-ngl", "-ot", "--tensor-split"}.isdisjoint(planned["argv"])
        assert running.context_of("chat") == planned["conversation_context"]
        taken = [card["current"]["malloc"] for card in running.cards()]
        assert taken == pytest.approx(start_bytes(planned), abs=within_mib * MIB)


def test_a_very_long_context_is_only_a_limit(cli, folder):
    """The cache of a larger file in its place would not fit in RAM."""
    put(folder, "small", "llama-3.2-1b")
    plan = cli("explain", "--models-dir", folder, "--gpu", "24G", "--ram", "48G", "--json").json
    assert plan["models"][0]["slots"] > 1 and "ctx-size" not in read_preset(plan["preset"])["small"]


def test_models_that_split_a_card_keep_their_placement(cli, folder):
    """With --fit the first to load would take the card, or the second would get none of it."""
    put(folder, "one", "qwen3-32b")
    put(folder, "two", "qwen3-32b")
    line = "--models-dir", folder, "--models-max", "2", "--gpu", "24G", "--ram", "48G", "--json"
    models = cli("explain", *line).json["models"]
    assert all("-ngl" in model["argv"] for model in models if model["spilled"])


def test_what_the_user_fixed_stays(cli, folder):
    put(folder, "chat", "llama-3.1-8b")
    for flags in (["--fit", "off"], ["-ngl", "99", "-c", "4096"], ["--gpu-only", "-c", "4096"]):
        plan = cli("explain", "--models-dir", folder, "--gpu", "12G", *flags, "--json").json
        argv = plan["models"][0]["argv"]
        assert argv[argv.index("--fit") + 1] == "off" and {"-ngl", "-c"} <= set(argv)
    plan = cli("explain", "--models-dir", folder, "--gpu", "12G", "-fitt", "2048", "--json").json
    assert int(read_preset(plan["preset"])["chat"]["fit-target"]) > 2048


def test_a_build_that_can_hang_gets_no_folder_with_a_damaged_file(cli, lab, folder):
    put(folder, "chat", "tiny-dense")
    line = "flags", "--models-dir", folder, "--server", support.server("cpu-9222"), "--no-probe"
    assert "--models-dir" in cli(*line).out
    (folder / "damaged.gguf").write_bytes(b"GGUF")
    result = cli(*line)
    assert "--models-dir" not in result.out and "can hang" in result.err


@pytest.mark.parametrize("kind", ["router", "llama-swap"])
def test_a_config_has_the_fallback_too(cli, folder, kind):
    put(folder, "chat", "llama-3.1-8b")
    text = cli("config", kind, folder, "--gpu", "12G").out
    assert "fit-target" in text and "gpu-layers" not in text and "-ngl" not in text
