"""A chat model, an embedder and a reranker on one simulated 24 GB card, started in every order.

python -m benchmarks.neighbours [BUILD [CHAT_MODEL]]
"""

import contextlib
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

from tests import support

CARD = "RTX 4090:24564:8.9:late=256:used=400"


def lines(chat_model):
    return {
        "chat": [support.zoo(chat_model), "-c", "32k"],
        "embedder": [support.zoo("nomic-embed-text-v1.5"), "--embeddings", "-c", "2048"],
        "reranker": [support.zoo("qwen3-0.6b"), "--reranking", "-c", "8192"],
    }


def work(name, served):
    """One request that nearly fills the context."""
    if name == "chat":
        served.call("/completion", {"prompt": [50] * 32000, "n_predict": 2})
    elif name == "embedder":
        served.call("/embedding", {"content": [50] * 2000})
    else:
        served.call("/embedding", {"content": [50] * 8000})  # the graph of a rerank


def run(order, build, chat_model, folder):
    ledger = folder / "ledger.json"
    os.environ["XDG_STATE_HOME"] = str(folder)
    support.run("--version", before=support.on_cards(CARD, ledger=ledger))
    start = [
        *support.joining(ledger),
        *support.LLAMAFIT,
        "serve",
        "--server",
        support.server(build),
    ]
    with contextlib.ExitStack() as stack:
        servers = {}
        for name in order:
            served = stack.enter_context(
                support.serving([*start, *lines(chat_model)[name]], folder)
            )
            if not served.started():
                return f"the {name} did not start: {served.log.read_text()[-400:]}"
            servers[name] = served
        # The table's first line says where the model is.
        spilled = [
            n for n, s in servers.items() if "on the GPU" not in s.log.read_text().split("\n")[0]
        ]
        for name, served in servers.items():
            if (
                name == "chat" or name not in spilled
            ):  # on the CPU its one large batch takes minutes
                work(name, served)
        (card,) = json.loads(ledger.read_text())["cards"]
    if card["failures"]:
        return f"{card['failures']} allocations failed"
    where = f"{' and '.join(spilled)} partly in RAM" if spilled else "all on the GPU"
    return f"held, {where}, {card['min_free'] >> 20} MiB free at least"


def main(build="debian", chat_model="gemma-3-12b"):
    results = []
    for order in itertools.permutations(lines(chat_model)):
        with tempfile.TemporaryDirectory() as folder:
            results.append(run(order, build, chat_model, Path(folder)))
        print(f"{', '.join(order):<28}{results[-1]}", flush=True)
    return 0 if all(result.startswith("held") for result in results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
