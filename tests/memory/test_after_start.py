"""What a server allocates after its start, against the ledger of simulated cards.

Each case starts the real server with llamafit's flags, sends the request that allocates, and
compares each card's peak with the plan. The driver is left out of both, and so is the margin.
"""

import json
import socket

import pytest

from llamafit.units import MIB
from tests import support
from tests.support import zoo

CARD = "A:24000:8.6"
P40 = "A:24000:6.1"
HISTORY = list(range(40, 240))
REUSE = [
    ("/completion", {"prompt": prompt, "n_predict": 1, "id_slot": 0})
    for prompt in (HISTORY, [*HISTORY[:30], *HISTORY[60:], 50])
]
PROMPT = [("/completion", {"prompt": HISTORY * 3, "n_predict": 2})]
LONG_PROMPT = [("/completion", {"prompt": HISTORY * 21, "n_predict": 2})]
BURST = [("/completion", {"prompt": [[50 + i] for i in range(16)], "n_predict": 4})]
REPEAT = [("/completion", {"prompt": [64] * 200, "n_predict": 99, "logit_bias": [[64, 1000]]})]
SHIFT = "-c 64k -ub 64 -ctk q8_0 -ctv q8_0 --cache-reuse 16"
ROWS = "-c 4k -sm row -ts 1,9 --no-probe"  # the older card makes both convert the output weight
TENSOR = "-c 8k -sm tensor -ctxcp 0 --no-probe"
LARGE_BATCH = "-c 8k -ub 2048"
ALIGNMENT_MIB = 12  # each buffer is rounded up to 2 MiB


def serve(tmp_path, name, build, cards, flags, requests):
    """The plan, and the cards of the ledger."""
    ledger = tmp_path / "ledger.json"
    argv = [*support.on_cards(*cards, ledger=ledger), *support.LLAMAFIT, "serve", zoo(name)]
    argv += ["--server", support.server(build), "--json", "--cache-ram", "0", *flags.split()]
    with support.serving(argv, tmp_path) as served:
        assert served.started(), served.log.read_text()
        for path, body in requests:
            served.call(path, body)
        log = served.log.read_text(errors="replace")
    plan, _ = json.JSONDecoder().raw_decode(log, log.index("{"))
    return plan, json.loads(ledger.read_text())["cards"]


def spare_mib(pool, card):
    """What the plan counted beyond what the card's buffers and pool took."""
    planned = sum(item["bytes"] for item in pool["items"] if item["kind"] != "driver")
    return (planned - card["peak"]["malloc"] - card["peak"]["vmm"]) // MIB


@pytest.mark.parametrize(
    ("name", "build", "cards", "flags", "requests", "most_spare_mib"),
    [
        ("tiny-dense", "debian", [CARD], SHIFT, REUSE, 32),
        ("tiny-dense", "cuda-7880", [CARD], SHIFT, REUSE, 160),  # the pool is for a full context
        ("tiny-dense", "debian", [CARD] * 3, f"{SHIFT} -ts 1,1,1", REUSE, 1100),  # a pipeline
        ("llama-3.2-1b", "debian", ["A:9000:6.1"], "-c 4k -np 16", BURST, 40),  # has its kernels
        ("llama-3.2-1b", "debian", ["A:9000:6.0"], "-c 4k -np 1 --spec-default", REPEAT, 32),
        ("glm-4.7-flash", "debian", [P40], LARGE_BATCH, LONG_PROMPT, 48),  # no tensor cores
        ("gemma-4-e4b", "debian", ["A:9000:7.5"], LARGE_BATCH, LONG_PROMPT, 32),  # no bf16
        ("llama-3.2-1b", "cuda-7880", [CARD, "B:1500:8.9"], "-c 8k -sm row -ub 512", PROMPT, 96),
        ("llama-3.2-1b", "cuda-7880", ["A:9000:6.1", CARD], f"{ROWS} -np 16", BURST, 256),
        ("qwen3.5-27b", "debian", [CARD] * 3, f"{TENSOR} -ts 5,3,2", PROMPT, 340),
    ],
)
@pytest.mark.usefixtures("lab")
def test_the_plan_covers_the_peak(tmp_path, name, build, cards, flags, requests, most_spare_mib):
    plan, used = serve(tmp_path, name, build, cards, flags, requests)
    assert plan["spilled"] == 0 and not any(card["failures"] for card in used)
    spare = [spare_mib(pool, card) for pool, card in zip(plan["pools"], used, strict=False)]
    assert min(spare) >= -ALIGNMENT_MIB and max(spare) <= most_spare_mib, spare


@pytest.mark.parametrize(
    ("name", "flags", "tokens"),
    [
        ("nomic-embed-text-v1.5", "", 2040),
        ("nomic-embed-text-v1.5", "-c 512 -ub 2048", 500),  # four inputs outgrow what is reserved
        ("tiny-dense", "--pooling mean -c 3k -np 1", 3000),
    ],
)
@pytest.mark.usefixtures("lab")
def test_an_input_as_long_as_the_context_is_embedded(tmp_path, name, flags, tokens):
    inputs = [[50 + index] * tokens for index in range(1 if "-np" in flags else 4)]
    requests = [("/embedding", {"content": inputs})]
    plan, (card,) = serve(tmp_path, name, "debian", [CARD], f"--embeddings {flags}", requests)
    assert not plan["warnings"] and spare_mib(plan["pools"][0], card) >= -ALIGNMENT_MIB


def test_an_embedder_that_has_no_room_for_its_context_is_still_served(cli, stored_server):
    def plan(flags):
        server = stored_server("cpu-9222")  # later builds split a reranker's input
        words = "--gpu", "8G", "--server", server, "--json", *flags.split()
        return cli("flags", zoo("qwen3-0.6b"), *words)

    assert plan("--reranking").value("-c") == plan("--reranking").value("-ub") == "8192"
    short = plan("--reranking -c 32k")
    assert short.json["spilled"] == 0 and "will refuse more than" in short.warnings[0]
    stretched = cli(
        "flags",
        zoo("nomic-embed-text-v1.5"),
        "--gpu",
        "8G",
        "--json",
        "-c",
        "8k",
        "--rope-scale",
        "4",
    )
    assert stretched.value("-ub") == stretched.value("-b") == "8192"
    assert "-ub" not in plan("--embeddings --pooling last").json["argv"]
    assert plan("--embeddings").json["context"] > 8192  # a chat model keeps its context


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.usefixtures("lab")
def test_a_card_on_another_machine_is_probed_and_fits(tmp_path):
    port, remote = support.free_port(), tmp_path / "remote.json"
    rpc = [support.LAB / "debian/bin/ggml-rpc-server", "-H", "127.0.0.1", "-p", str(port)]
    cards = support.on_cards("Far:1600:8.6:late=256", ledger=remote)
    with support.serving([*cards, *rpc], tmp_path, port) as far:
        support.wait_for(lambda: is_listening(port) or far.process.poll())
        flags = f"--rpc 127.0.0.1:{port} -c 64k -ctk f16 -ctv f16"
        plan, (near,) = serve(tmp_path, "tiny-dense", "debian", ["Near:1500:8.6"], flags, PROMPT)
        (far_card,) = json.loads(remote.read_text())["cards"]
    pools = {pool["name"]: pool for pool in plan["pools"]}
    assert plan["spilled"] == far_card["failures"] == near["failures"] == 0
    assert {i["source"] for i in pools["RPC0"]["items"] if i["kind"] == "kv"} == {"measured"}
    assert -ALIGNMENT_MIB <= spare_mib(pools["RPC0"], far_card) < 64


@pytest.mark.usefixtures("lab")
def test_an_rpc_server_that_is_down(cli):
    address = f"127.0.0.1:{support.free_port()}"
    line = zoo("tiny-dense"), "--server", support.server("debian"), "--rpc", address
    assert cli("flags", *line).is_error(2, address, "Start it")


@pytest.mark.usefixtures("lab")
def test_the_newest_build_has_no_row_split():
    line = zoo("tiny-dense"), "--server", support.server("debian"), "-sm", "row"
    result = support.run("flags", *line, before=support.on_cards(CARD, CARD))
    assert result.returncode == 2 and "no -sm row for CUDA0" in result.stderr


@pytest.mark.usefixtures("lab")
def test_lost_flash_attention_is_seen_through_json_logs(tmp_path):
    (config := tmp_path / "config/llama.cpp/config.ini").parent.mkdir(parents=True)
    config.write_text("[*]\nlog-jsonl = true\n")
    line = zoo("tiny-dense"), "--server", support.server("debian"), "-c", "4k", "--json"
    result = support.run(
        "flags", *line, "-ctk", "iq4_nl", "-ctv", "f16", before=support.on_cards(CARD)
    )
    plan = json.loads(result.stdout)
    assert {"flag": "-fa", "value": "off"}.items() <= next(
        decision for decision in plan["decisions"] if decision["flag"] == "-fa"
    ).items()
    assert plan["pools"][0]["items"][0]["source"] == "measured"
