"""`flags --for`, through the real llama-bench and llama-cli."""

import json
import subprocess
from pathlib import Path

import pytest

from tests import support
from tests.support import zoo

CARDS = support.on_cards("A:2000:8.9", "B:2000:8.9")
SERVER_ONLY = "--port 1 --api-key hush --metrics --alias name"


def through(tool, build, flags, *more):
    """What llamafit printed, and what the tool printed when it was given that."""
    server = support.server(build)
    before = () if build.startswith("cpu") else CARDS
    words = zoo("tiny-moe"), "--for", tool, "--server", server, "--no-probe", *flags.split()
    printed = support.run("flags", *words, before=before)
    assert printed.returncode == 0 and "hush" not in printed.stdout, printed
    argv = [*before, Path(server).with_name(f"llama-{tool}"), *printed.stdout.splitlines(), *more]
    ran = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=99)
    assert ran.returncode == 0, ran
    return printed, ran


@pytest.mark.parametrize(
    ("build", "flags", "expected"),
    [
        (
            "debian",
            r"-ts 3,1 -dev CUDA1,CUDA0 -ot blk\.0\.ffn_up=CPU,blk\.1\.ffn_up=CPU -lm none -ub 128",
            {
                "tensor_split": "3.00/1.00",
                "devices": "CUDA1/CUDA0",
                "tensor_buft_overrides": r"blk\.0\.ffn_up=CPU;blk\.1\.ffn_up=CPU",
                "load_mode": "none",
                "n_ubatch": 128,
            },
        ),
        (
            "cuda-7880",
            "-ncmoe 2 --no-mmap -ctk q8_0 -nkvo",
            {"n_cpu_moe": 2, "use_mmap": False, "type_v": "q8_0", "no_kv_offload": True},
        ),
        ("cpu-6441", "-fa on", {"flash_attn": True, "n_threads": 1}),
    ],
)
@pytest.mark.usefixtures("lab")
def test_llama_bench_runs_the_plan_once(build, flags, expected):
    flags = f"{flags} -c 1k -t 1 {SERVER_ONLY}"
    _, ran = through("bench", build, flags, "-p", "0", "-n", "1", "-r", "1", "-o", "json")
    (run,) = json.loads(ran.stdout)
    assert {key: run[key] for key in expected} == expected


@pytest.mark.usefixtures("lab")
def test_llama_cli_gets_the_whole_context():
    flags = f"-c 2k -ncmoe 1 --temp 0 {SERVER_ONLY}"
    printed, ran = through("cli", "debian", flags, "-p", "Hi", "-n", "2", "-st", "-v")
    assert "--temp" in printed.stdout and "--metrics" in printed.stderr
    assert "n_ctx_seq = 2048" in " ".join(ran.stderr.split())


def test_without_the_tools_and_with_a_wrong_name(cli, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CACHE_TYPE_K", "q8_0")
    words = "flags", zoo("llama-3.3-70b"), "--gpu", "24G", "--gpu", "24G", "--metrics", "--for"
    bench = cli(*words, "bench", "--json")
    assert bench.json["argv"][0] == "llama-bench" and "/" in bench.value("-ts")
    assert bench.value("-ctk") == "q8_0"
    assert not {"--metrics", "-np", "-kvu"} & set(cli(*words, "cli").out.split())
    assert cli(*words, "perplexity").is_error(2, "--for", "bench")
