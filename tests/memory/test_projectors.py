"""Projectors at their largest image or recording, against what the real server takes."""

import base64
import json

import pytest

from llamafit.units import MIB
from tests import support
from tests.lab import gauntlet
from tests.lab.hollow import projectors
from tests.lab.hollow.model import Model
from tests.lab.hollow.projectors import Tower
from tests.memory.test_after_start import CARD, spare_mib
from tests.support import zoo

SIGLIP = Tower(2, 1152, 4304, 16)  # two blocks take as large a buffer as 27


def tiny(make, path, *towers, **keys):
    """Writes a projector for tiny-swa, with these `clip.vision` keys changed."""
    file = make(Model("gemma3", "Tiny", shapes={"token_embd.weight": (256, 2048)}), *towers)
    file.set({f"vision.{key}": value for key, value in keys.items()}).write(path)
    return path


def projector_mib(result, place="CUDA0"):
    items = (item for pool in result.json["pools"] for item in pool["items"])
    return sum(i["bytes"] for i in items if (i["kind"], i["place"]) == ("projector", place)) / MIB


@pytest.fixture
def plan(cli, stored_server):
    def run(projector, flags="", name="tiny-swa", build="debian"):
        words = "--mmproj", projector, "--gpu", "48G", "--server", stored_server(build), "--json"
        return cli("flags", zoo(name), *words, "--mmproj-offload", *flags.split())

    return run


@pytest.mark.parametrize(
    ("name", "projector", "flags", "peak_mib"),
    [
        ("gemma-3-12b", "gemma-3-12b", "", 815 + 121 + 38),
        ("gemma-4-26b-a4b", "gemma4v", "-ub 2048", 1139 + 658 + 104),
        ("gemma-4-26b-a4b", "gemma4v", "-ub 2048 -fa off --image-max-tokens 1089", 1139 + 6108),
        ("gemma-4-e4b", "gemma4v-gemma4a", "-ub 512", 946 + 436 + 74 + 101 + 24),
        ("gemma-3-12b", "gemma4uv", "-ub 2048", 780),  # all of it, with 10 minutes of audio
        ("qwen3.5-27b", "qwen3vl", "", 888 + 482 + 172),
        ("qwen3.5-27b", "qwen25vl", "", 1318 + 1358 + 148),
        ("qwen3.5-27b", "qwen25vl", "--image-max-tokens 256", 1318 + 573),  # the warm-up's stays
        ("qwen3-32b", "pixtral", "", 839 + 258 + 40),
        ("llama-3.1-8b", "ultravox", "", 1316 + 51 + 20),
        ("qwen3-30b-a3b", "qwen3a", "", 1244 + 554 + 24),
    ],
)
def test_without_a_probe_the_plan_covers_the_peak(plan, name, projector, flags, peak_mib):
    """Each peak is the weights, compute buffers and scratch that build 11669 allocated."""
    planned_mib = projector_mib(plan(zoo(f"{projector}-mmproj"), f"-c 16k {flags}", name))
    assert peak_mib <= planned_mib <= peak_mib * 1.1 + 100


@pytest.mark.parametrize(
    ("make", "towers", "flags"),
    [
        (projectors.gemma4, [SIGLIP], "-ub 2048"),
        (projectors.gemma4, [SIGLIP], "-ub 512"),  # the server lowers the image's tokens to that
        (projectors.qwen3, [SIGLIP], ""),
        (projectors.gemma4_unified, [], ""),  # it encodes a recording in one piece
    ],
    ids=["Gemma 4", "Gemma 4 capped", "Qwen 3", "Gemma 4 12B"],
)
@pytest.mark.usefixtures("lab")
def test_the_largest_input_fits_the_plan(tmp_path, make, towers, flags):
    ledger, projector = tmp_path / "ledger.json", tiny(make, tmp_path / "mmproj.gguf", *towers)
    argv = [*support.on_cards(CARD, ledger=ledger), *support.LLAMAFIT, "serve", zoo("tiny-swa")]
    argv += ["--server", support.server("debian"), "--mmproj", projector, "--json", "-c", "16k"]
    with support.serving([*argv, "-ctxcp", "0", *flags.split()], tmp_path) as served:
        assert served.started(), served.log.read_text()
        gauntlet.show_media(f"http://127.0.0.1:{served.port}")
        pool = gauntlet.printed_plan(served.log.read_text())["pools"][0]
    (card,) = json.loads(ledger.read_text())["cards"]
    assert 0 <= spare_mib(pool, card) <= 200


@pytest.mark.usefixtures("lab")
def test_the_probe_shows_an_encoder_that_has_no_flash_attention(tmp_path):
    """Vulkan has it only for heads of a multiple of 8 values, and these have 86."""
    projector = tiny(projectors.pixtral, tmp_path / "mmproj.gguf", Tower(1, 1204, 256, 14))
    line = "flags", zoo("tiny-swa"), "--server", support.server("debian-vulkan"), "--json"
    line += "--mmproj", projector, "-c", "8k"
    result = support.run(*line, before=support.on_cards("Radeon RX 7900 XTX:24560:vulkan"))
    (item,) = (
        i for i in json.loads(result.stdout)["pools"][0]["items"] if i["kind"] == "projector"
    )
    assert item["bytes"] > 4 * 14 * 4096**2  # the scores of 4,096 patches


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [("--image-max-tokens 600", ["-ub", "640"]), ("-ub 128", ["-b", "128"])],
)
@pytest.mark.usefixtures("lab")
def test_an_image_does_not_abort_a_build_that_never_shrinks_it(tmp_path, flags, chosen):
    """Stock 9222 ends at "non-causal attention requires n_ubatch >= n_tokens" on both lines."""
    argv = [*support.LLAMAFIT, "serve", zoo("tiny-swa"), "--server", support.server("cpu-9222")]
    argv += ["--mmproj", zoo("tiny-gemma4v-mmproj"), "-c", "2k", "--json", *flags.split()]
    pixels = base64.b64encode(b"P5 1200 1200 255\n" + bytes(1200 * 1200)).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/pgm;base64,{pixels}"}}
    chat = {"messages": [{"role": "user", "content": [image]}], "max_tokens": 1}
    with support.serving(argv, tmp_path) as served:
        assert served.started(), served.log.read_text()
        assert served.call("/v1/chat/completions", chat)["usage"]["prompt_tokens"] > 256
        assert " ".join(chosen) in " ".join(gauntlet.printed_plan(served.log.read_text())["argv"])


def test_a_given_batch_that_lets_an_image_abort_gets_a_warning(plan):
    result = plan(zoo("tiny-gemma4v-mmproj"), "-ub 128 -b 1024", build="cpu-9222")
    assert any("280 tokens" in warning and "aborts" in warning for warning in result.warnings)


def test_a_limit_in_the_file_is_counted(plan, tmp_path):
    """Build 11669 logs this image_max_pixels, which is four times its own."""
    path = tiny(projectors.qwen3, tmp_path / "a.gguf", SIGLIP, image_max_pixels=4096 * 4096)
    assert projector_mib(plan(path, "-c 32k")) > 4 * (482 + 172)
    assert projector_mib(plan(path, "-c 32k --image-max-tokens 1024")) < 482 + 172


def test_an_unknown_type_gets_as_much_as_the_largest_usual_one(plan, tmp_path):
    tower = Tower(2, 1280, 3456, 16)
    path = tiny(projectors.qwen25, tmp_path / "a.gguf", tower, projector_type="next_year")
    result = plan(path, "-c 16k")
    assert projector_mib(result) > 1358 + 148 and result.value("--mtmd-batch-max-tokens") == "1"


def test_a_type_with_no_real_limit_is_given_one(plan, tmp_path):
    """clip.cpp allows Youtu-VL 62,500 tokens, whose mask alone would take over 100 GiB."""
    path = tiny(projectors.qwen25, tmp_path / "a.gguf", SIGLIP, projector_type="youtuvl")
    result = plan(path, "-c 32k")
    assert result.json["fits"] and result.value("--image-max-tokens") == "4096"


def test_large_images_stay_on_the_gpu_beside_experts_in_ram(cli):
    line = zoo("gemma-4-26b-a4b"), "--mmproj", zoo("gemma4v-mmproj"), "--gpu", "5060 Ti:16G"
    result = cli("flags", *line, "--json")
    assert result.json["spilled"] and "--no-mmproj-offload" not in result.json["argv"]
