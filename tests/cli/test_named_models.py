"""Sections of models.ini, and of other presets, as models."""

import os
import urllib.error
from pathlib import Path

import pytest

import llamafit
from llamafit.units import GIB
from tests import support
from tests.support import zoo

BOX = "--gpu", "3090", "--system-ram", "64G"
CODER = f"[coder]\nmodel = {zoo('llama-3.1-8b')}\n"


@pytest.fixture
def models(tmp_path, monkeypatch):
    """Writes models.ini."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)

    def write(text, encoding="utf-8"):
        path = tmp_path / "config/llamafit/models.ini"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding, newline="")
        return path

    return write


def test_a_section_is_its_flags_and_options(cli, models):
    models(f"[*]\ntop-k = 5\ntemp = 1\n{CODER}temp = 0.25\nusers = 2:16k\njinja = no\n")
    named = cli("explain", "coder", *BOX, "--json").json
    flags = "--top-k", "5", "--temp", "0.25", "--no-jinja", "--alias", "coder", "--users", "2:16k"
    typed = cli("explain", zoo("llama-3.1-8b"), *flags, *BOX, "--json").json
    assert named == typed and named["context"] == 32768
    assert llamafit.plan("coder", gpu="3090", system_ram="64G").argv == named["argv"]


@pytest.mark.parametrize(
    ("for_all", "section", "line", "slots", "context"),
    [
        ("", "users = 2:16k", "--users 3:4k", 3, 12288),
        ("", "users = 2:16k", "-c 8k", 2, 8192),
        ("", "users = 2:16k", "-np 1 -c 8k", 1, 8192),
        ("", "c = 2048\nparallel = 1", "--users 2:4k", 2, 8192),
        ("ctx-size = 2048", "users = 2:16k", "", 2, 32768),
        ("users = 2:16k", "ctx-size = 2048", "", 2, 2048),
        ("c = 1024", "ctx-size = 2048", "", 1, 2048),
    ],
)
def test_the_line_comes_first_and_then_the_section(
    cli, models, monkeypatch, for_all, section, line, slots, context
):
    path = models(f"[*]\n{for_all}\n{CODER}{section}\n")
    alone = cli("explain", "coder", *line.split(), *BOX, "--json").json
    routed = cli("explain", "--models-preset", path, *line.split(), *BOX, "--json").json
    for plan in (alone, *routed["models"]):
        assert (plan["slots"], plan["context"]) == (slots, context)
    assert "users" not in Path(routed["preset"]).read_text()


def test_a_flag_on_the_line_replaces_the_sections(cli, models, monkeypatch):
    models(f"{CODER}temp = 0.25\not = blk.1=CPU\nvram = 10G\n")
    monkeypatch.setenv("LLAMAFIT_VRAM", "20G")
    result = cli("flags", "coder", "--temp", "1", "-ot", "blk.2=CPU", *BOX, "--json")
    assert not {"0.25", "blk.1=CPU"} & set(result.json["argv"])
    assert result.json["pools"][0]["available"] == 10 * GIB


def test_the_lines_own_preset_comes_before_other_names(cli, models, tmp_path):
    models(f"[chat]\nmodel = {zoo('tiny-moe')}\n")
    support.link(tmp_path / "mine/chat.gguf", zoo("tiny-swa"))
    cli("list", tmp_path / "mine")
    Path("daily.ini").write_text(f"[chat]\nmodel = {zoo('tiny-dense')}\n")
    result = cli("flags", "--models-preset", "daily.ini", "chat", *BOX, "--json")
    assert result.value("-m") == zoo("tiny-dense") and "--models-preset" not in result.json["argv"]
    assert cli("flags", "chat", *BOX, "--json").value("-m") == zoo("tiny-moe")
    assert cli("flags", "--models-preset", "daily.ini", "cat").is_error(2, "[cat]", "has: chat")
    assert cli("explain", "chta").is_error(2, "Did you mean chat?", "llamafit search chta")


def test_a_file_of_that_name_comes_first_but_no_folder(cli, models):
    models(CODER)
    os.mkdir("coder")
    assert cli("flags", "coder", *BOX, "--json").value("-m") == zoo("llama-3.1-8b")
    os.rmdir("coder")
    support.link(Path("coder"), zoo("tiny-dense"))
    assert cli("flags", "coder", *BOX, "--json").value("-m") == "coder"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff[coder]\r\nmodel = {home}/m.gguf\r\ntemp=0.25 ; warm\r\n",
        '[ Coder ]\nmodel = "{home}/m.gguf"\ntemp = 0,25\n',
        "[coder]\nm = ~/m.gguf\ntemperature = 0.25\nload-on-startup = true\n[broken\n",
        "[coder]\nModel = '{home}/m.gguf'\nTEMP =\u00a00.25\nusers = '2'\n",
        "[coder]\nmodel = ../../m.gguf\ntemp = 0.25\n",
        "[mine]\nalias = other,coder\nLLAMA_ARG_MODEL = {home}/m.gguf\ntemp = 0.25",
        "[coder]\nmodel = m\ntemp = 0.25\n",
    ],
)
def test_as_people_type_it(cli, models, tmp_path, monkeypatch, text):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    cli("list", support.link(tmp_path / "m.gguf", zoo("tiny-dense")))
    models(text.format(home=tmp_path.as_posix()))
    result = cli("flags", "coder", *BOX, "--json")
    assert Path(result.value("-m")).samefile(zoo("tiny-dense")) and "0.25" in result.json["argv"]


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ("--temp 0.2", "a dash"),
        ("temp: 0.2", "has no `=`"),
        ("  api-key = hunter2", "indent"),
        ("num_ctx = 2048", "Did you mean ctx-size?"),
        ("model = qwen3:8b", "llamafit search qwen3 8b"),
        ("model = https://me:hunter2@hub.example/m", "does not exist"),
        ("tmep = 0.2", "Did you mean temp?"),
        ("ctx-size = lots", "takes"),
        ("users = 0", "takes a count"),
        ("vram = 8", "takes"),
        ("gpu = 3090", "only for the command line"),
        ("jinja = maybe", "true or false"),
        ("mmproj = nowhere.gguf", "does not exist"),
        ("hf-repo = qwen3", "OWNER/REPOSITORY"),
        ("model = lab/tiny:Q4_K_M", "`hf-repo`"),
        ("users = 2:8k\nc = 4096", "says otherwise"),
        ("[coder]", "replaces the one in line 1"),
    ],
)
def test_a_mistake_is_named_with_its_line(cli, models, mistake, said):
    path = models(f"{CODER}{mistake}\n[other]\nmodel = {zoo('tiny-dense')}\n")
    result = cli("explain", "coder", *BOX)
    assert result.is_error(2, f"line 3 of {path}", said) and "hunter2" not in result.err
    listed = {row["name"]: row for row in cli("list", *BOX, "--json").json["models"]}
    assert listed["other"]["fits"] and "line 3" in listed["coder"]["refusal"]


def test_a_file_that_cannot_be_read_is_named(cli, models):
    models(CODER, "utf-16")
    assert cli("explain", "coder").is_error(2, "line 1", "UTF-16")
    models("[coder]\ntemp = 1\n")
    assert cli("explain", "coder").is_error(2, "[coder] in line 1", "names no model")


def test_keys_above_the_first_section_are_a_mistake(cli, models):
    models(f"; mine\ntemp = 0.1\n{CODER}")
    assert cli("explain", "coder").is_error(2, "`temp` in line 2", "[*]")


def test_texts_and_lists_stay_as_they_are(cli, models):
    models(f'{CODER}tags = 7,13\ngrammar = "a"\nLLAMA_ARG_THINK_BUDGET = 0\n')
    result = cli("flags", "coder", *BOX, "--json")
    flags = "--tags", "--grammar", "--reasoning-budget"
    assert [result.value(flag) for flag in flags] == ["7,13", '"a"', "0"]


def test_a_preset_in_a_variable_changes_no_name(cli, models, monkeypatch):
    models(CODER)
    monkeypatch.setenv("LLAMA_ARG_MODELS_PRESET", "nowhere.ini")
    assert cli("flags", "coder", *BOX).status == 0 and "coder" in cli("list", *BOX).out


def test_a_named_model_is_there_once(cli, hub, models, download):
    download("-hf", "lab/draft")
    models("[mine]\nhf-repo = lab/draft\nalias = yours\nload-on-startup = true\n")
    for command in (["list"], ["flags"], ["config", "router"]):
        result = cli(*command, *BOX, "--json").json
        assert [model["name"] for model in result["models"]] == ["mine"]
    section = support.parsed_preset(result["config"])["mine"]
    assert (section["alias"], section["load-on-startup"]) == ("yours", "true")


def test_no_secret_of_a_section_reaches_a_config(cli, hub, models):
    hub.gated.add("lab/draft")
    url = f"{hub.storage_url}/lab/draft/blob/x/draft-Q8_0.gguf?token=hunter2"
    models(f"[gated]\nhf-repo = lab/draft\nhf-token = hf_hunter2\n[signed]\nmodel-url = {url}\n")
    for kind in ("router", "llama-swap"):
        result = cli("config", kind, *BOX)
        assert "gated" in result.out and "hunter2" not in result.out + result.err


def test_a_router_does_not_open_a_model_that_has_a_key(cli, models):
    models(f"[*]\nhost = 192.0.2.1\n{CODER}api-key-file = keys.txt\n")
    assert cli("flags", *BOX).is_error(2, "Move the key to [*]")


def test_a_value_that_only_the_server_can_judge(cli, debian, models):
    models(f"{CODER}temp = warm\n")
    assert cli("explain", "coder", "--server", debian).is_error(2, "`temp` in line 3")


def test_a_section_may_name_a_model_on_the_hub(cli, hub, models, download):
    models("[eyes]\nmodel = hf.co/lab/tiny:Q4_K_M\n[lab/draft]\nc = 512\n")
    assert download("eyes").value("--alias") == "eyes"
    assert Path(download("lab/draft").value("-m")).name == "draft-Q8_0.gguf"


def test_list_and_config_have_the_sections(cli, models):
    models(f"[*]\napi-key = hunter2\n{CODER}temp = 0.25\nc = 4096\n")
    (row,) = cli("list", *BOX, "--json").json["models"]
    assert (row["name"], row["source"], row["context"]) == ("coder", "preset", 4096)
    for kind in ("router", "llama-swap"):
        config = cli("config", kind, *BOX).out
        assert "coder" in config and "0.25" in config and "hunter2" not in config


def test_a_section_keeps_to_its_own_limits_in_a_router(cli, models):
    path = models(f"{CODER}vram = 8G\nram = 3G\n[other]\nmodel = {zoo('llama-3.1-8b')}\n")
    coder, other = cli("explain", "--models-preset", path, *BOX, "--json").json["models"]
    card, ram = (pool["planned"] for pool in coder["pools"])
    assert 7 * GIB < card <= 8 * GIB < other["pools"][0]["planned"] and ram <= 3 * GIB


def test_by_name_and_behind_one_port(debian, models, tmp_path):
    port = support.free_port()
    models(
        f"[*]\nport = {port}\napi-key = hunter2\n"
        f"[chat]\nmodel = {zoo('tiny-dense')}\ntemp = 0.25\nusers = 2:512\n"
    )
    body = {"model": "chat", "prompt": [1, 2], "n_predict": 1}
    for words in (["chat"], []):
        argv = [*support.LLAMAFIT, "serve", *words, "--server", debian]
        with support.serving(argv, tmp_path, port) as served:
            assert served.started()
            reply = served.call("/completion", body, key="hunter2")
            assert reply["generation_settings"]["temperature"] == 0.25
            with pytest.raises(urllib.error.HTTPError, match="401"):
                served.call("/completion", body)
            assert "hunter2" not in served.log.read_text()
    stored = [path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file()]
    assert stored and not any(b"hunter2" in data for data in stored)
