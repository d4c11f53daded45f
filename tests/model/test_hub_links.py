"""Links to the hub, as people paste them."""

import pytest

from llamafit.hardware.measurements import LoadedProfile
from llamafit.launch.job import read_job
from llamafit.llamacpp.command import words_of
from llamafit.options import Options
from tests import support
from tests.support import zoo

SHARD = "Q4_K_M/m-Q4_K_M-00002-of-00002.gguf"
MACHINE = ("--gpu", "24G,24G", "--json")


@pytest.mark.parametrize(
    ("link", "flags"),
    [
        ("hf.co/lab/large:Q2_K", "lab/large:Q2_K"),
        (" huggingface.co/lab/large:q2_k\n", "lab/large:q2_k"),
        ("https://hf.co/lab/large:Q2_K", "lab/large:Q2_K"),
        ("https://huggingface.co/lab/large", "lab/large"),
        ("HTTPS://www.HuggingFace.co/lab/large/?local-app=llama.cpp#files", "lab/large"),
        ("https://huggingface.co/lab/large/tree/main", "lab/large"),
        ("https://huggingface.co/lab/large/discussions/3", "lab/large"),
        ("https://huggingface.co/lab/large/blob/main/README.md", "lab/large"),
        ("https://huggingface.co/lab/large/tree/main/Q4_K_M", "lab/large:Q4_K_M"),
        ("https://huggingface.co/lab/large/blob/main/m-Q2_K.gguf", "lab/large -hff m-Q2_K.gguf"),
        ("https://huggingface.co/lab/large/raw/main/m-Q2_K.gguf", "lab/large -hff m-Q2_K.gguf"),
        ("hf.co/lab/large/m-Q2_K.gguf", "lab/large -hff m-Q2_K.gguf"),
        ("hf.co/lab/large/resolve/main/m-Q2_K.gguf?download=true", "lab/large -hff m-Q2_K.gguf"),
        (
            f"https://huggingface.co/lab/large?show_file_info={SHARD.replace('/', '%2F')}",
            f"lab/large -hff {SHARD}",
        ),
    ],
)
def test_a_link_is_the_same_as_hf(link, flags):
    expected = ["-hf", *flags.replace("-hff", "--hf-file").split()]
    for before in ([], ["-hf"]):
        job = read_job([*before, link], Options(), {"PATH": ""}, LoadedProfile())
        assert list(words_of(job.arguments)) == expected


def test_a_link_in_a_variable_for_a_draft_or_to_another_hub(cli, hub, monkeypatch):
    result = cli("explain", f"{hub.url}/lab/tiny", "-hfd", "hf.co/lab/draft", *MACHINE)
    assert (result.value("-hf"), result.value("-hfd")) == ("lab/tiny:Q4_K_M", "lab/draft")
    monkeypatch.setenv("LLAMA_ARG_MODEL", "hf.co/lab/large:Q2_K")
    result = cli("explain", *MACHINE)
    assert (result.value("-hf"), result.json["unset"]) == ("lab/large:Q2_K", ["LLAMA_ARG_MODEL"])


def test_a_files_own_url_stays_a_url(cli, hub):
    url = f"{hub.url}/lab/large/resolve/v2/m-Q2_K.gguf"
    for given in (url, "hf.co/lab/large/blob/v2/m-Q2_K.gguf"):
        assert cli("explain", given, *MACHINE).value("-mu") == url


def test_a_file_with_such_a_path_comes_first(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    support.link(tmp_path / "hf.co/lab/m.gguf", zoo("tiny-dense"))
    assert cli("explain", "hf.co/lab/m.gguf", *MACHINE).value("-m") == "hf.co/lab/m.gguf"


@pytest.mark.parametrize(
    ("link", "said"),
    [
        ("https://huggingface.co/lab", "not a model's page"),
        ("https://huggingface.co/datasets/lab/large", "not a model's page"),
        ("hf.co/lab/large/tree/v2", "revision v2"),
        ("hf.co/lab/large:Q9", "has no quant Q9"),
    ],
)
def test_a_link_that_names_no_model(cli, hub, link, said):
    assert cli("explain", link).is_error(2, said)
