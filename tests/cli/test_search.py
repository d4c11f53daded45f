"""`search`, against the stand-in hub."""

import pytest
from huggingface_hub import HfApi, close_session

from tests import support
from tests.hub_models import write_qwen3
from tests.lab.hollow.vocab import Vocab
from tests.support import zoo

LAPTOP = "--gpu", "4060 Laptop", "--system-ram", "16G"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, vocab = tmp_path_factory.mktemp("qwen3"), Vocab("gpt2", 2048, 1700)
    tags = {"4B": ["Q4_K_M", "Q8_0"], "235B-A22B": ["Q2_K"]}
    found = {size: write_qwen3(folder, size, vocab, tags[size]) for size in tags}
    return found | {"8B": write_qwen3(folder, "8B", vocab)}


@pytest.fixture
def shelf(hub, files):
    hub.repos = {f"lab/Qwen3-{size}-GGUF": paths for size, paths in files.items()}
    hub.repos |= {
        "lab/Qwen3-8B": {"README.md": __file__},
        "lab/Qwen3-Image-GGUF": {"image-Q4_0.gguf": __file__},
        "lab/embed-GGUF": {"embed.Q8_0.gguf": zoo("nomic-embed-text-v1.5")},
    }
    hub.about = {
        "lab/Qwen3-4B-GGUF": {"downloads": 2000, "trendingScore": 3},
        "lab/Qwen3-8B-GGUF": {"downloads": 30000, "trendingScore": 1},
        "lab/Qwen3-235B-A22B-GGUF": {"downloads": 100, "trendingScore": 9},
        "lab/Qwen3-Image-GGUF": {"downloads": 90000, "pipeline_tag": "text-to-image"},
    }
    return hub


def repos(result):
    return [model["repo"].removeprefix("lab/").removesuffix("-GGUF") for model in result["models"]]


def test_the_screen(cli, shelf):
    screen = cli("search", "qwen3", *LAPTOP).out
    assert screen == support.expected_screen("search", screen)


def test_the_quant_is_the_one_that_explain_marks(cli, shelf):
    for machine in (LAPTOP, ("--gpu", "6G", "--system-ram", "8G"), ("--unified", "M4:8G")):
        shelf.links.clear()
        (found,) = cli("search", "qwen3-8b", *machine, "--json").json["models"]
        assert len(shelf.links) <= 6  # of ten files
        compared = cli("explain", f"hf.co/{found['repo']}", *machine, "--json").json
        assert [quant["quant"] for quant in compared["quants"] if quant["best"]] == [found["quant"]]
        pasted = cli("explain", *found["argv"][2:], *machine, "--json").json
        assert (pasted["context"], pasted["speed"]) == (found["context"], found["speed"])


def test_flags_count_and_stay_in_the_command(cli, shelf):
    usual, long = (
        cli("search", "8b", *LAPTOP, *flags, "--json").json["models"][0]
        for flags in ((), ("-c", "24k", "--gpu-only"))
    )
    assert long["context"] == 24576 and long["bytes"] < usual["bytes"]
    assert long["argv"][4:] == ["-c", "24576", "--gpu-only"]


def test_no_words_give_the_trending_ones(cli, shelf):
    result = cli("search", *LAPTOP, "--json").json
    assert repos(result) == ["Qwen3-235B-A22B", "Qwen3-4B", "Qwen3-8B", "embed"]
    assert [model["fits"] for model in result["models"]] == [False, True, True, True]


@pytest.mark.parametrize(
    "words", [["qwen3", "8b"], ["Qwen3 8B"], ["qwen3:8b"], ["https://hf.co/lab/Qwen3-8B-GGUF"]]
)
def test_words_as_people_type_them(cli, shelf, words):
    assert repos(cli("search", *words, *LAPTOP, "--json").json) == ["Qwen3-8B"]


@pytest.mark.parametrize(("words", "sort"), [("qwen3", "downloads"), (None, "trending_score")])
def test_the_query_is_that_of_the_hubs_client(cli, shelf, words, sort):
    cli("search", *filter(None, [words]), *LAPTOP)
    fields = ["downloads", "pipeline_tag"]
    api = HfApi(shelf.url)
    list(api.list_models(search=words, filter="gguf", sort=sort, limit=100, expand=fields))
    ours, theirs = shelf.searches
    assert ours == theirs


def test_it_reads_on_until_some_fit(cli, shelf, files):
    for index in range(8):
        shelf.repos[f"lab{index}/Qwen3-235B"] = files["235B-A22B"]
        shelf.about[f"lab{index}/Qwen3-235B"] = {"downloads": 10**6}
    models = cli("search", "qwen3", *LAPTOP, "--json").json["models"]
    assert sum(model["fits"] for model in models) == 2
    assert not any("235B" in path and "/resolve/" in path for _, _, path, _ in shelf.requests)


def test_a_repository_that_cannot_be_read_hides_no_other(cli, shelf):
    shelf.gated.add("lab/Qwen3-8B-GGUF")
    shelf.repos["lab/Qwen3-\x1b[2J"] = shelf.repos["lab/Qwen3-4B-GGUF"]
    shelf.repos["lab/Qwen3-4B-GGUF"] = shelf.repos["lab/Qwen3-4B-GGUF"] | {
        "Qwen3-4B-Q4_K_M.gguf": __file__
    }
    shown = cli("search", "qwen3", *LAPTOP).out
    assert "is gated" in shown and "-hf lab/Qwen3-4B-GGUF:" in shown and "\x1b" not in shown


def test_each_failure_is_one_line(cli, shelf, monkeypatch):
    assert "Try fewer" in cli("search", "nothing", *LAPTOP).out
    assert cli("search", "qwen3", "--users", "2", "-np", "4").is_error(2, "says otherwise")
    assert cli("search", "--unified", "MacBook Air:8G").is_error(2, '--unified "M2:8G"')
    assert cli("search", "--offline").is_error(1, "offline", "llamafit list")
    shelf.allowance_is_spent = True
    assert cli("search", "qwen3", *LAPTOP).is_error(1, "allowance")
    shelf.rate_limited = True
    assert cli("search", "qwen3").is_error(1, "rate limit")
    shelf.stop()
    close_session()
    assert cli("search", "qwen3").is_error(1, "cannot connect")


def test_what_leads_here(cli):
    assert "llamafit search" in cli("explain", *LAPTOP).out
    assert cli("explain", "qwen3:8b").is_error(2, "`llamafit search qwen3 8b`")
