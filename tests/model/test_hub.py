"""The real huggingface_hub client against a stand-in hub."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import close_session

from llamafit.model import hub_files
from llamafit.model.hub_files import HubModel
from tests import support
from tests.support import zoo

PATHS = [
    "BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf", "BF16/mmproj-F32.gguf",
    "m-Q4_K.gguf", "m-q4_k_m.gguf", "m.Q8_0.gguf", "mmproj-F16.gguf", "mmproj-Q8_0.gguf",
]  # fmt: skip


@pytest.mark.parametrize(
    ("wanted", "without", "expected"),
    [
        (HubModel("a/b"), "", ("m-q4_k_m.gguf", None)),
        (HubModel("a/b"), "q4_k_m", ("m.Q8_0.gguf", None)),
        (HubModel("a/b"), "q4_k_m Q8_0", (PATHS[0], None)),
        (HubModel("a/b", "q4_k", projector=True), "", ("m-Q4_K.gguf", "mmproj-Q8_0.gguf")),
        (HubModel("a/b", "bf16", projector=True), "", (PATHS[0], PATHS[2])),
        (HubModel("a/b", file=PATHS[1]), "", (PATHS[0], None)),
        (HubModel("a/b", "F32"), "", None),
    ],
)
def test_the_files_that_llama_server_would_pick(wanted, without, expected):
    paths = [path for path in PATHS if not any(word in path for word in without.split())]
    assert hub_files.choose(wanted, paths) == expected


DRAFTS = ["m-Q4_0.gguf", "mtp-m-BF16.gguf", "mtp-m-Q4_K.gguf", "mtp-m-Q4_0.gguf"]
DRAFTS += ["other/mtp-m-Q8_0.gguf", "dflash-m-Q8_0.gguf", "dspark-m-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("tag", "kinds", "expected"),
    [
        ("q4_0", "draft-mtp", "mtp-m-Q4_0.gguf"),
        ("Q8_0", "draft-mtp", "mtp-m-Q4_K.gguf"),
        ("BF16", "draft-mtp ngram-mod", "mtp-m-BF16.gguf"),
        ("", "draft-dflash draft-dspark", "dspark-m-Q8_0.gguf"),
        ("", "draft-eagle3 draft-simple", None),
    ],
)
def test_the_draft_file_that_llama_server_would_pick(tag, kinds, expected):
    assert hub_files.choose_draft(HubModel("a/b", tag), kinds.split(), DRAFTS) == expected


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_explaining_a_40_gb_model_reads_only_headers(cli, hub, ignores_ranges):
    hub.ignores_ranges = ignores_ranges
    flags = "--gpu", "24G,24G", "--json"
    remote = cli("explain", "-hf", "lab/large:q4_k_m", *flags)
    assert remote.json["pools"] == cli("explain", zoo("llama-3.3-70b"), *flags).json["pools"]
    assert remote.value("-hf") == "lab/large:q4_k_m"
    assert hub.sent_bytes < (40e6 if ignores_ranges else 10e6)  # sockets buffer what is not read


def test_one_link_serves_every_range_of_a_header(cli, hub):
    assert cli("explain", "-hf", "lab/large:Q2_K").status == 0
    (link,) = hub.links
    assert link.uses > 1


def test_a_link_that_is_refused_is_asked_for_again(cli, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_s3cret")
    hub.gated.add("lab/large")
    hub.link_uses = 1
    assert "Llama 3.1 8B" in cli("explain", "-hf", "lab/large:Q2_K").out
    tokens = {(role, token) for role, *_, token in hub.requests}
    assert tokens == {("hub", "Bearer hf_s3cret"), ("storage", None)}
    hub.link_uses = 0
    assert cli("explain", "-hf", "lab/large:Q3_K_M").is_error(2, "refused (HTTP 403)")


def test_a_plain_url(cli, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_s3cret")
    result = cli("explain", f"{hub.storage_url}/lab/large/blob/x/m-Q2_K.gguf?signature=s3cret")
    assert result.status == 0 and "Llama 3.1 8B" in result.out and "s3cret" not in result.out
    assert not any(token for *_, token in hub.requests)


def test_every_quant_is_listed_and_the_best_marked(cli, hub):
    result = cli("explain", "-hf", "lab/large", "--gpu", "24G", "--ram", "16G", "--json")
    rows = [(q["quant"], q["fits"], q["best"]) for q in result.json["quants"]]
    assert rows == [("Q2_K", True, False), ("Q3_K_M", True, True), ("Q4_K_M", False, False)]
    assert result.value("-hf") == "lab/large:Q3_K_M"
    screen = cli("explain", "-hf", "lab/large", "--gpu", "24G", "--ram", "16G").out
    assert screen == support.expected_screen("quants", screen)
    assert cli("explain", "-hf", "lab/large", "--gpu", "1G", "--ram", "1G").status == 3


def test_serve_downloads_once_and_then_needs_no_hub(lab, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_s3cret")
    hub.gated.add("lab/tiny")
    argv = [*support.LLAMAFIT, "serve", "-hf", "lab/tiny", "-c", "1k"]
    for _ in "12":
        with support.serving([*argv, "--server", support.server("debian")], tmp_path) as served:
            assert served.answers()
            assert served.call("/props")["modalities"]["vision"]
            assert served.call("/v1/models")["data"][0]["id"] == "lab/tiny"
            assert "s3cret" not in served.log.read_text()
        hub.stop()
    tokens = {(role, token) for role, *_, token in hub.requests}
    assert tokens == {("hub", "Bearer hf_s3cret"), ("storage", None)}


def test_a_draft_file_comes_with_its_model(cli, hub, download):
    def draft_bytes(result):
        items = (item for pool in result.json["pools"] for item in pool["items"])
        return sum(item["bytes"] for item in items if item["kind"] == "draft")

    assert "-md" not in download("-hf", "lab/hybrid", "--no-probe").json["argv"]
    words = "-hf", "lab/hybrid:Q4_K_M", "--spec-type", "draft-mtp", "-c", "1k", "--no-probe"
    # Only -hf makes the server fetch what is missing.
    remote = cli("explain", *words, "--json")
    assert remote.value("-hf") == "lab/hybrid:Q4_K_M" and draft_bytes(remote) > 0
    listed = cli("explain", "-hf", "lab/hybrid", "--spec-type", "draft-dflash", "--json")
    assert draft_bytes(listed) > 0
    assert Path(download(*words).value("-md")).name == "mtp-m-Q8_0.gguf"
    hub.requests.clear()
    assert Path(download(*words).value("-md")).name == "mtp-m-Q8_0.gguf" and not hub.requests


def test_a_draft_in_the_repository_is_offered(cli, hub, download):
    def offered(result):
        return [(o["argv"][-2:], "downloads" in o["why"]) for o in result.json["offers"]]

    files = {"m-Q4_K_M.gguf": "qwen3.5-27b", "mtp-m-Q8_0.gguf": "qwen3.6-27b-mtp-file"}
    hub.repos["lab/qwen"] = {path: zoo(name) for path, name in files.items()}
    words = "-hf", "lab/qwen:Q4_K_M", "--gpu", "5090", "--spec-draft-n-max", "3", "--json"
    expected = [(["--spec-type", "draft-mtp"], True)]
    assert offered(cli("flags", *words)) == []
    assert offered(cli("explain", *words)) == offered(cli("flags", *words)) == expected

    download("-hf", "lab/hybrid", "--no-probe")
    assert any("mtp-m" in path for _, _, path, _ in hub.requests)
    hub.requests.clear()
    assert cli("explain", "-hf", "lab/hybrid:Q4_K_M", "--gpu", "3090").status == 0
    assert not hub.requests


def test_mtp_is_not_chosen_where_the_server_would_fetch_a_file_for_it(cli, hub):
    hub.repos["lab/own"] = {"m-Q4_K_M.gguf": zoo("qwen3.6-27b-mtp")}
    hub.repos["lab/both"] = hub.repos["lab/own"] | {"mtp-m-Q8_0.gguf": zoo("qwen3.6-27b-mtp-file")}
    own, both = (
        cli("explain", "-hf", f"lab/{name}:Q4_K_M", "--gpu", "3090", "--json").json
        for name in ("own", "both")
    )
    assert "draft-mtp" in own["argv"] and "draft-mtp" not in both["argv"]
    (offer,) = both["offers"]
    assert cli(*offer["argv"][1:]).json["context"] == offer["context"]


def test_hfd_prefers_a_draft_file_to_a_whole_model(hub, download):
    def drafting(*flags):
        result = download(zoo("tiny-hybrid"), "-hfd", "lab/hybrid", "--no-probe", *flags)
        return Path(result.value("-md")).name, result.value("--spec-type")

    assert drafting() == ("mtp-m-Q8_0.gguf", "draft-mtp")
    assert drafting("--spec-type", "draft-dflash") == ("dflash-m-Q8_0.gguf", "draft-dflash")
    assert drafting("--spec-type", "draft-simple") == ("m-Q4_K_M.gguf", "draft-simple")


def test_the_cache_is_used_without_the_network(cli, hub, download, tmp_path, monkeypatch):
    words = "-hf", "lab/tiny", "--hf-file", "tiny-Q4_K_M.gguf", "--no-mmproj", "-hfd", "lab/draft"
    first = download(*words)
    assert (
        Path(first.value("-md")).name == "draft-Q8_0.gguf" and "--mmproj" not in first.json["argv"]
    )
    hub.requests.clear()
    assert download(*words).json["argv"] == first.json["argv"]
    shutil.rmtree(tmp_path / "cache")  # as if another program had filled the hub's cache
    assert cli("explain", "-hf", "lab/tiny:q4_k_m", "--json").value("-m") == first.value("-m")
    assert cli("explain", "-hf", "lab/large", "--offline").is_error(2, "offline")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert cli("explain", "-hf", "lab/draft", "--json").json["quants"][0]["quant"] == "Q8_0"
    assert not hub.requests


def test_what_cannot_fit_is_not_downloaded(hub, download, tmp_path, monkeypatch):
    assert "short by" in download("-hf", "lab/large", "--ram", "8G").json["refusal"]
    usage = shutil.disk_usage(tmp_path)._replace(free=1 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    refusal = download("-hf", "lab/large:Q2_K")
    assert refusal.status == 3 and "4.6 GiB of disk" in refusal.err
    assert not (tmp_path / "hub").exists()


def test_each_failure_names_its_cause(cli, hub):
    hub.gated.add("lab/tiny")
    hub.repos["lab/weights"] = {"README.md": __file__}
    assert cli("explain", "-hf", "lab/tiny").is_error(2, "gated", "HF_TOKEN")
    assert cli("explain", "-hf", "lab/tinny").is_error(2, "does not exist", "spelling")
    assert cli("explain", "-hf", "tiny").is_error(2, "OWNER/REPOSITORY")
    assert cli("explain", "-hf", "lab/weights").is_error(2, "no GGUF")
    assert cli("explain", "-hf", "lab/large:Q9").is_error(2, "Q9", "Q4_K_M, Q2_K, Q3_K_M")
    hub.allowance_is_spent = True
    assert cli("explain", "-hf", "lab/large").is_error(1, "download allowance", "402")
    hub.rate_limited = True
    assert cli("explain", "-hf", "lab/large").is_error(1, "rate limit")
    hub.stop()
    close_session()
    assert cli("explain", "-hf", "lab/large").is_error(1, "cannot connect")


@pytest.mark.parametrize(
    "setting", ["ALL_PROXY=socks://127.0.0.1:1", "HF_ENDPOINT=http://[", "SSL_CERT_FILE=/none"]
)
def test_a_network_setting_that_cannot_work(hub, setting):
    name, value = setting.split("=")
    result = support.run("explain", "-hf", "lab/tiny", "--gpu", "8G", variables={name: value})
    assert result.returncode == 2 and result.stderr.count("\n") == 1
    assert name in result.stderr
