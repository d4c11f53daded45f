"""--debug logs to stderr, and changes nothing else."""

import re

from tests import support
from tests.support import zoo


def test_it_logs_the_machine_the_probe_and_the_scores(lab):
    line = "flags", zoo("llama-3.1-8b"), "--server", support.server("debian"), "--api-key", "hush"
    line += "--ram", "16G"  # what is free may change between the two runs
    cards = support.on_cards(support.RTX_3060)
    logged, plain = (support.run(*line, *more, before=cards) for more in (["--debug"], []))
    assert logged.stdout == plain.stdout and "debug:" not in plain.stderr
    for phrase in ("debug: CUDA0: ", "debug: RAM: ", "debug: probe: ", "CUDA0 (RTX 3060)"):
        assert phrase in logged.stderr
    assert "hush" not in logged.stderr
    last_search = logged.stderr.rpartition("debug: search:")[2]
    scores = re.findall(r"score ([\d.]+) = .* ([\d,]+) tokens", last_search)
    assert len(scores) > 1 and scores == sorted(scores, key=lambda pair: float(pair[0]))
    assert f"-c\n{scores[0][1].replace(',', '')}\n" in plain.stdout


def test_json_stays_alone_on_stdout(cli):
    result = cli("explain", zoo("llama-3.1-8b"), "--gpu", "8G", "--json", "--debug")
    assert result.json["fits"] and "debug: score" in result.err


def test_a_models_name_stays_text(cli):
    name = "general.name=str:\x1b[2J\x07name"
    result = cli("explain", zoo("tiny-dense"), "--override-kv", name, "--debug")
    assert re.search("debug: model: .*name", result.err)
    assert not {"\x1b", "\x07"} & set(result.err)
