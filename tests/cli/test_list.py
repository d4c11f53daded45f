"""`list`, the names that it gives, and `config`."""

import contextlib
import hashlib
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from llamafit.report import progress as delayed_progress
from tests import support
from tests.lab.hollow import archs
from tests.lab.hollow.blocks import Dims
from tests.lab.hollow.vocab import Vocab
from tests.support import link, zoo

PRETEND = "--gpu", "3090", "--ram", "32G"


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path


def pull(home, name, **layers):
    """As `ollama pull` leaves it."""
    entries = []
    for kind, targets in layers.items():
        for target in targets if isinstance(targets, list) else [targets]:
            digest = hashlib.sha256(f"{name}{kind}{target}".encode()).hexdigest()
            link(home / f"ollama/blobs/sha256-{digest}", target)
            media_type = f"application/vnd.ollama.image.{kind}"
            entries.append({"mediaType": media_type, "digest": f"sha256:{digest}"})
    manifest = home / "ollama/manifests/registry.ollama.ai" / name
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": entries}))


def by_name(result):
    assert result.status == 0, result
    return {model["name"]: model for model in result.json["models"]}


def test_a_folder(cli, home):
    folder = home / "models"
    for name in ("tiny-hybrid", "tiny-hybrid-mtp-file", "tiny-dense", "tiny-dense-lora"):
        link(folder / f"{name}.gguf", zoo(name))
    for shard in ("-00001-of-00002", "-00002-of-00002"):
        link(folder / f"big/big{shard}.gguf", zoo(f"llama-3.3-70b-split{shard}"))
    link(folder / "half-00002-of-00002.gguf", zoo("llama-3.3-70b-split-00002-of-00002"))
    link(folder / "eyes/eyes-Q4_K_M.gguf", zoo("tiny-swa"))
    link(folder / "eyes/mmproj-F16.gguf", zoo("tiny-swa-mmproj"))
    link(folder / "mmproj-F16.gguf", zoo("tiny-swa-mmproj"))
    link(folder / "old/tiny-dense.gguf", zoo("tiny-dense"))
    link(folder / "old/loop", folder)
    (folder / "page.gguf").write_text("<html>")

    result = cli("list", folder, *PRETEND, "-c", "4k", "--json")
    models = by_name(result)
    assert list(models) == [
        "big", "eyes-Q4_K_M", "half", "models/tiny-dense", "old/tiny-dense", "page", "tiny-hybrid",
    ]  # fmt: skip
    assert models["eyes-Q4_K_M"]["projector"] == str(folder / "eyes/mmproj-F16.gguf")
    assert models["tiny-hybrid"]["drafts"] == [str(folder / "tiny-hybrid-mtp-file.gguf")]
    assert models["models/tiny-dense"]["adapters"] == [str(folder / "tiny-dense-lora.gguf")]
    assert result.json["strays"] == [str(folder / "mmproj-F16.gguf")]
    assert "HTML page" in models["page"]["refusal"] and "shard" in models["half"]["refusal"]

    alone = cli("explain", "big", *PRETEND, "-c", "4k", "--json")
    assert alone.value("-m") == models["big"]["path"] and alone.value("--alias") == "big"
    assert models["big"]["spilled"] == alone.json["spilled"] > 0
    assert models["big"]["speed"]["prompt_tps"] > models["big"]["speed"]["generation_tps"] > 0
    assert cli("explain", "tiny-hybird", *PRETEND).is_error(2, "Did you mean tiny-hybrid?")
    assert cli("list", home / "nowhere").is_error(2, "does not exist")


def test_a_bare_list_has_the_folders_that_it_was_shown(cli, home, monkeypatch):
    monkeypatch.chdir(link(home / "mine/old.gguf", zoo("tiny-dense")).parent)
    cli("list", ".", *PRETEND)
    monkeypatch.chdir(home)
    link(home / "mine/new.gguf", zoo("tiny-moe"))
    assert cli("flags", "new", *PRETEND).status == 0
    assert list(by_name(cli("list", *PRETEND, "--json"))) == ["new", "old"]
    (home / "mine").rename(home / "unplugged")
    assert not by_name(cli("list", *PRETEND, "--json"))


def test_ollamas_split_model_loads(debian, home):
    pull(home, "library/split/latest", model=support.write_split_model(home))
    argv = [*support.LLAMAFIT, "serve", "split", "-c", "512", "--server", debian]
    with support.serving(argv, home) as served:
        assert served.answers() and "Modelfile" in served.log.read_text()


@pytest.mark.parametrize(
    ("model", "draft"), [("tiny-hybrid", "tiny-hybrid-mtp-file"), ("tiny-dense", "tiny-dense")]
)
def test_ollamas_draft_layer_drafts(debian, home, model, draft):
    pull(home, "library/fast/latest", model=zoo(model), draft=zoo(draft))
    argv = [*support.LLAMAFIT, "serve", "fast", "-c", "512", "--spec-draft-p-min", "0"]
    with support.serving([*argv, "--server", debian], home) as served:
        assert served.started()
        body = {"prompt": [5, 6], "n_predict": 8, "ignore_eos": True}
        assert served.call("/completion", body)["timings"]["draft_n"] > 0


def test_ollamas_draft_is_left_out_where_it_cannot_or_should_not_run(cli, home, stored_server):
    pull(home, "library/fast/latest", model=zoo("tiny-hybrid"), draft=zoo("tiny-hybrid-mtp-file"))
    assert by_name(cli("list", *PRETEND, "--json"))["fast:latest"]["drafts"]
    for words in (["--spec-type", "none"], ["--server", stored_server("cpu-7423")]):
        assert "-md" not in cli("flags", "fast", *words, *PRETEND, "--json").json["argv"]


def test_a_projector_beside_the_model_is_offered(cli):
    line = "flags", zoo("tiny-swa"), *PRETEND
    offered = cli(*line)
    assert f"--mmproj {zoo('tiny-swa-mmproj')};" in offered.err.replace("\\", "/")
    assert "mmproj" not in offered.out
    assert "--mmproj" not in cli(*line, "--no-mmproj").err
    assert "--mmproj" not in cli("flags", zoo("tiny-dense"), *PRETEND).err


def test_the_usual_stores_and_their_names(cli, home):
    assert "No GGUF model was found" in cli("list", *PRETEND).out
    snapshot = home / "hub/models--lab--eyes/snapshots/0"
    link(snapshot / "eyes-UD-Q4_K_XL.gguf", zoo("tiny-swa"))
    link(snapshot / "mmproj-F16.gguf", zoo("tiny-swa-mmproj"))
    (home / ".lmstudio").mkdir()
    (home / ".lmstudio/settings.json").write_text(json.dumps({"downloadsFolder": f"{home}/lms"}))
    link(home / "lms/lab/moe-GGUF/moe-Q8_0.gguf", zoo("tiny-moe"))
    pull(home, "library/llama3.1/8b", model=zoo("tiny-dense"), template=__file__)
    pull(home, "someone/eyes/latest", model=zoo("tiny-swa"), projector=zoo("tiny-swa-mmproj"))
    pull(home, "library/far/cloud")

    # These need no list to have been made.
    named = cli("flags", "llama3.1:8b", *PRETEND, "--json")
    assert Path(named.value("-m")).samefile(zoo("tiny-dense"))
    assert named.value("--alias") == "llama3.1:8b"
    for name in ("someone/eyes", "lab/eyes:UD-Q4_K_XL"):
        assert "--mmproj" in cli("flags", name, *PRETEND).out.split()
    assert "--mmproj" not in cli("flags", "someone/eyes", "--no-mmproj", *PRETEND).out.split()

    models = by_name(cli("list", *PRETEND, "--json"))
    assert list(models) == ["lab/eyes:UD-Q4_K_XL", "llama3.1:8b", "moe-Q8_0", "someone/eyes:latest"]
    assert all(model["fits"] for model in models.values())


@pytest.mark.parametrize("tensor", ["v.patch_embedding.weight", "blk.0.ollamas_own.weight"])
def test_a_file_that_only_ollama_loads(cli, lab, home, tensor):
    """The header gives the first away, and the probe finds the second."""
    model = archs.llama("Odd", Vocab("llama", 512), Dims(2, 256, 256, 4, 4, 64, 4096))
    model.add(tensor, 256, 256)
    pull(home, "library/odd/1b", model=model.write(home / "odd.gguf")[0])
    line = "explain", "odd:1b", "--server", support.server("debian")
    assert cli(*line).is_error(2, "Ollama's own format", "-hf")
    if tensor.startswith("v."):
        assert "Ollama's own" in by_name(cli("list", *PRETEND, "--json"))["odd:1b"]["refusal"]


def test_a_long_name_has_a_line_to_itself_on_a_terminal(cli, home, monkeypatch):
    long_name = "Qwen3-Coder-30B-A3B-Instruct-1M-abliterated-UD-Q4_K_XL"
    link(home / f"models/{long_name}.gguf", zoo("qwen3-30b-a3b"))
    link(home / "models/small.gguf", zoo("llama-3.2-1b"))
    assert f"{long_name}  17.3 GiB" in cli("list", home / "models", *PRETEND).out
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    shown = re.sub(r"\x1b\[\d*m", "", cli("list", home / "models", *PRETEND).out)
    titles, name, figures, small = shown.splitlines()[:4]
    assert name == f"  {long_name}" and len(titles) == len(figures) == len(small) <= 80


def test_progress_shows_only_after_a_second(cli, home, monkeypatch):
    link(home / "models/tiny.gguf", zoo("tiny-dense"))
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(delayed_progress, "PATIENCE_S", 1000)
    assert cli("list", home / "models", *PRETEND, terminal=True).err == ""
    monkeypatch.setattr(delayed_progress, "PATIENCE_S", 0)
    assert "Planning tiny" in cli("list", home / "models", *PRETEND, terminal=True).err
    assert cli("list", home / "models", *PRETEND).err == ""


def test_the_routers_config(cli, home, monkeypatch):
    link(home / "models/eyes.gguf", zoo("tiny-swa"))
    link(home / "models/mmproj-eyes.gguf", zoo("tiny-swa-mmproj"))
    link(home / "hub/models--lab--moe/snapshots/0/moe-UD-Q4_K_XL.gguf", zoo("tiny-moe"))
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "1024")
    line = "config", "router", home / "models", home / "hub", *PRETEND
    result = cli(*line, "--jinja", "--temp", "0.1", "--api-key", "hunter2")
    assert "--models-max 2" in result.out and "hunter2" not in result.out + result.err
    sections = support.parsed_preset(result.out)
    assert list(sections) == ["eyes", "lab/moe:Q4_K_XL"] and "mmproj" in sections["eyes"]
    for section in sections.values():
        assert (section["ctx-size"], section["jinja"], section["temp"]) == ("1024", "true", "0.1")
    assert cli(*line, "--reverse-prompt", "###").is_error(2, "--reverse-prompt", "`#`")
    assert cli("config", "nginx").is_error(2, "llama-swap")


def test_the_commands_of_a_llama_swap_set_run_together(lab, home):
    link(home / "models/it's ${PORT} & more.gguf", zoo("tiny-dense"))
    link(home / "models/embed.gguf", zoo("nomic-embed-text-v1.5"))
    ledger = home / "ledger.json"
    line = "config", "llama-swap", home / "models", "--server", support.server("debian")
    result = support.run(*line, before=support.on_cards("GTX:4096:8.6", ledger=ledger))
    config = yaml.safe_load(result.stdout)
    matrix = config["matrix"]
    names = [matrix["vars"][short] for short in matrix["sets"]["set1"].split(" & ")]
    assert names == ["embed", "it's $_{PORT} & more"]
    with contextlib.ExitStack() as stack:
        servers = []
        for name in names:
            port = support.free_port()
            argv = shlex.split(config["models"][name]["cmd"].replace("${PORT}", str(port)))
            joined = [*support.joining(ledger), *argv]
            servers.append(stack.enter_context(support.serving(joined, home, port)))
        assert servers[1].answers() and servers[0].started()
        assert servers[0].call("/v1/embeddings", {"input": "Hello"})["data"]
    assert json.loads(ledger.read_text())["cards"][0]["failures"] == 0


def test_a_config_keeps_the_variables_that_chose_its_cards(lab, home):
    """llama-swap's config-schema.json has `env` as a list of NAME=value."""
    link(home / "models/chat.gguf", zoo("tiny-dense"))
    ledger, variables = home / "ledger.json", {"CUDA_VISIBLE_DEVICES": "1"}
    cards = support.on_cards("GTX:4096:8.6", "GTX:4096:8.6", ledger=ledger)

    def config(kind):
        line = "config", kind, home / "models", "--server", support.server("debian")
        return support.run(*line, before=cards, variables=variables).stdout

    assert ";   env CUDA_VISIBLE_DEVICES=1 llama-server --models-preset" in config("router")
    model, port = yaml.safe_load(config("llama-swap"))["models"]["chat"], support.free_port()
    argv = shlex.split(model["cmd"].replace("${PORT}", str(port)))
    with support.serving([*cards, "env", *model["env"], *argv], home, port) as served:
        assert served.answers()
    used = [bool(card["peak"]["total"]) for card in json.loads(ledger.read_text())["cards"]]
    assert used == [False, True]


def test_the_manifests_of_ollama_0_40(cli, home):
    """A name is a link to a blob, which may list a manifest for each runner."""

    def blob(document):
        data = json.dumps(document).encode()
        digest = hashlib.sha256(data).hexdigest()
        (home / f"ollama/blobs/sha256-{digest}").write_bytes(data)
        return f"sha256:{digest}"

    def manifest_of(name):
        pull(home, f"library/{name}/1b", model=zoo(name))
        path = home / f"ollama/manifests/registry.ollama.ai/library/{name}/1b"
        return blob(json.loads(path.read_text()))

    def listing(**runners):
        return blob({"manifests": [{"runner": r, "digest": d} for r, d in runners.items()]})

    dense, moe, absent = manifest_of("tiny-dense"), manifest_of("tiny-moe"), f"sha256:{'0' * 64}"
    shutil.rmtree(home / "ollama/manifests")
    for name, digest in {
        "plain": dense,
        "both": listing(ggml=dense, llamacpp=moe),
        "one": listing(llamacpp=absent, ggml=dense),
        "apple": listing(mlx=dense, llamacpp=absent),
    }.items():
        path = home / f"ollama/manifests-v2/ollama.com/library/{name}/latest"
        link(path, home / "ollama/blobs" / digest.replace(":", "-"))
    listed = by_name(cli("list", *PRETEND, "--json"))
    assert listed.keys() == {"plain:latest", "both:latest", "one:latest", "apple:latest"}
    assert "no GGUF" in listed["apple:latest"]["refusal"]
    for name, model in {"plain": "tiny-dense", "both": "tiny-moe", "one": "tiny-dense"}.items():
        result = cli("flags", name, *PRETEND, "--json")
        assert Path(result.value("-m")).samefile(zoo(model))
        assert "Modelfile do not carry over" in result.warnings[0]
