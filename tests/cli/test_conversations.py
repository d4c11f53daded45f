"""Chat clients and agents on the real server, which counts the failures and the tokens read."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import support
from tests.lab.gauntlet import tokens
from tests.support import LLAMAFIT, zoo

pytestmark = pytest.mark.usefixtures("lab")


def serving(folder, build, *words):
    """On a simulated card, which reads a long prompt in no time."""
    argv = [*support.on_cards(support.RTX_3060), *LLAMAFIT, "serve", *words]
    return support.serving([*argv, "--server", support.server(build)], folder)


def read(served, prompt, **more):
    """Sends the prompt, and returns how many of its tokens the server had to read."""
    body = {"prompt": prompt, "n_predict": 8, "grammar": "root ::= [a-z]{64}", **more}
    return served.call("/completion", body)["timings"]["prompt_n"]


@pytest.mark.parametrize("build", ["debian", "cuda-7880"])
@pytest.mark.parametrize("flags", [["-c", "4096"], []])
def test_requests_that_each_fill_a_slot_all_succeed(tmp_path, build, flags):
    with serving(tmp_path, build, zoo("tiny-dense"), *flags) as served:
        assert served.started()
        props = served.call("/props")
        length = props["default_generation_settings"]["n_ctx"] - 16
        with ThreadPoolExecutor(4) as pool:
            counts = list(pool.map(lambda seed: read(served, tokens(seed, length)), range(4)))
    assert counts == [length] * 4 and props["total_slots"] == (1 if flags else 4)


@pytest.mark.parametrize("name", ["tiny-dense", "tiny-hybrid", "tiny-swa"])
@pytest.mark.parametrize(("share", "is_kept"), [(1, True), (0.8, False)])
def test_the_prompt_cache_that_we_call_enough_is_enough(cli, tmp_path, name, share, is_kept):
    line = zoo(name), "-c", "16384", "--ctx-checkpoints", "6"
    warned = cli("flags", *line, "--cache-ram", "1", "--server", support.server("debian"))
    mib = int(int(re.search(r"needs --cache-ram (\d+)", warned.err)[1]) * share)
    with serving(tmp_path, "debian", *line, "--cache-ram", mib) as served:
        assert served.started()
        history, counts = [], []
        for turn in range(8):
            history += tokens(turn, 2040)
            counts.append(read(served, history))
            read(served, tokens(50 + turn, 900))  # as for a title
        counts.append(read(served, [*history, 50]))
    assert (max(counts) < 3000) == is_kept


def test_the_routers_models_get_slots_and_spacing_too(tmp_path):
    support.link(tmp_path / "models/chat.gguf", zoo("tiny-hybrid"))
    with serving(tmp_path, "debian", "--models-dir", tmp_path / "models") as served:
        assert served.started()
        read(served, tokens(0, 100), model="chat")
        arguments = served.call("/models")["data"][0]["status"]["args"]
        assert served.call("/props?model=chat")["total_slots"] == 4
    assert {"--checkpoint-min-step", "--no-cache-idle-slots"} <= set(arguments)
    assert "--kv-unified" not in arguments
