"""Three servers on one card. benchmarks/neighbours.py does the same with real ones."""

import itertools
import subprocess
import sys

import pytest

from llamafit.hardware.measurements import LoadedProfile
from llamafit.launch.job import read_job
from llamafit.launch.start import reserve_memory
from llamafit.launch.steps import plan_launch
from llamafit.options import Options
from tests.support import zoo

CARD = "CUDA0: NVIDIA GeForce RTX 4090 (24080 MiB, 23600 MiB free)"
LINES = {
    "chat": [zoo("gemma-3-12b"), "-c", "32k"],
    "embedder": [zoo("nomic-embed-text-v1.5"), "--embeddings", "-c", "2048"],
    "reranker": [zoo("qwen3-0.6b"), "--reranking", "-c", "8192"],
}


@pytest.mark.usefixtures("cli")
@pytest.mark.parametrize("order", list(itertools.permutations(LINES)), ids="-".join)
def test_a_chat_model_an_embedder_and_a_reranker_fit_in_any_order(stored_server, request, order):
    options = Options(server=stored_server(devices=[CARD]), no_probe=True)
    plans = []
    for name in order:
        planned = plan_launch(read_job(LINES[name], options, {}, LoadedProfile()))
        assert planned.plan.fits and planned.plan.fully_offloaded
        plans.append(planned.plan)
        stand_in = subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(600)"])
        request.addfinalizer(stand_in.wait)
        request.addfinalizer(stand_in.kill)
        reserve_memory(planned, stand_in.pid)
    for index, pool in enumerate(plans[0].pools):
        assert sum(plan.pools[index].planned_bytes for plan in plans) <= pool.available_bytes
        assert plans[-1].pools[index].available_bytes < pool.available_bytes
