"""`search` on a stand-in hub that is 50 ms away, against `explain` for each repository in turn.

python -m benchmarks.search
"""

import os
import tempfile
import time
from pathlib import Path

from tests import support
from tests.hub_models import QWEN3, write_qwen3
from tests.lab.hollow.vocab import Vocab
from tests.stand_in_hub import Hub

MACHINES = {
    "8 GB laptop": ["--gpu", "4060 Laptop", "--system-ram", "16G"],
    "2 x 3090": ["--gpu", "2x3090", "--system-ram", "128G"],
}


def stocked_hub(folder):
    """Six repositories of ten quants, with a tokenizer of Qwen's size."""
    hub, vocab = Hub(), Vocab("gpt2", 151_936, 151_387, "qwen2")
    hub.repos = {f"lab/Qwen3-{size}-GGUF": write_qwen3(folder, size, vocab) for size in QWEN3}
    hub.latency_s, hub.page_size = 0.05, 1000
    return hub


def timed(hub, *commands):
    hub.sent_bytes, hub.requests = 0, []
    started = time.perf_counter()
    for words in commands:
        assert support.run(*words).returncode in (0, 3)
    return time.perf_counter() - started


def main():
    with tempfile.TemporaryDirectory() as folder:
        hub = stocked_hub(Path(folder))
        os.environ |= {"HF_ENDPOINT": hub.url, "HF_HOME": folder, "XDG_CACHE_HOME": folder}
        support.run("explain", support.zoo("tiny-dense"))  # fills the cache of tensor types
        for name, machine in MACHINES.items():
            each_s = timed(hub, *(["explain", "-hf", repo, *machine] for repo in hub.repos))
            search_s = timed(hub, ["search", "qwen3", *machine])
            print(
                f"{name}: {search_s:.1f} s, {search_s / each_s:.2f} of explaining each; "
                f"{len(hub.requests)} requests, {hub.sent_bytes / 1e6:.0f} MB"
            )
        hub.stop()


if __name__ == "__main__":
    main()
