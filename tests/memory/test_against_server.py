"""Computed sizes against the probe of a real build. benchmarks/accuracy.py has the whole grid."""

import subprocess
import sys

import pytest

from tests import support
from tests.lab.hollow import archs
from tests.lab.hollow.blocks import Dims, Experts, State, decoder, layers
from tests.lab.hollow.vocab import Vocab
from tests.memory.against_probe import compare

pytestmark = pytest.mark.usefixtures("lab")
VOCAB = Vocab("gpt2", 2048, 1700, "qwen2")
WINDOW = {"attention.sliding_window": 1024}
BEFORE, AFTER = ("attn_norm", "ffn_norm"), ("post_attention_norm", "post_ffw_norm")


def family(name, keys, norms, qk_norm=False, count=12, experts=None):
    dims = Dims(count, 256, 256, 4, 4, 64, 32768, tied=name in ("gemma2", "cohere2"))
    model = decoder(name, name, VOCAB, dims).set(keys | (experts.keys() if experts else {}))
    for layer in layers(model, dims):
        layer.norms(*norms)
        layer.attention(qk_norm=qk_norm)
        layer.moe(experts) if experts else layer.ffn()
        if name == "olmo2":
            layer.norms("attn_q_norm", "attn_k_norm")
    return model


def lfm2():
    dims = Dims(6, 256, 256, 4, 4, 64, 32768, tied=True)
    model = decoder("lfm2", "lfm2", VOCAB, dims)
    model.set({"attention.head_count_kv": [0, 0, 4] * 2, "shortconv.l_cache": 3})
    model.shapes["token_embd_norm.weight"] = model.shapes.pop("output_norm.weight")
    for layer in layers(model, dims):
        layer.norms(*BEFORE)
        layer.ffn()
        if layer.index % 3 == 2:
            layer.attention(qk_norm=True)
        else:
            model.overrides["*shortconv.conv.weight"] = archs.Type.F32
            layer.add("shortconv.conv.weight", 3, 256)
            layer.linear("shortconv.in_proj", 256, 768)
            layer.linear("shortconv.out_proj", 256, 256)
    return model


COHERE = {"logit_scale": 1.0, "attention.layer_norm_epsilon": 1e-5}
FAMILIES = {
    "gemma2, with its default window": lambda: family("gemma2", {}, BEFORE + AFTER),
    "gemma3 with no window": lambda: family("gemma3", {}, BEFORE + AFTER, True),
    "cohere2": lambda: family("cohere2", WINDOW | COHERE, ["attn_norm"]),
    "olmo2": lambda: family("olmo2", WINDOW, AFTER),
    "exaone4, small": lambda: family("exaone4", {}, AFTER, True),
    "exaone4 with 64 blocks": lambda: family("exaone4", {}, AFTER, True, 64),
    "smallthinker": lambda: family(
        "smallthinker", WINDOW | {"expert_gating_func": 1}, BEFORE, experts=Experts(4, 2, 256)
    ),
    "llama, which ignores the window": lambda: family("llama", WINDOW, BEFORE),
    "qwen3, which ignores the window": lambda: family("qwen3", WINDOW, BEFORE, True),
    "lfm2": lfm2,
    "nanbeige, which loops": lambda: family("nanbeige", {"num_loops": 2}, BEFORE),
}


def off(path, build, flags):
    samples = list(compare(str(path), build, flags))
    assert samples
    return [sample for sample in samples if not sample.passes]


@pytest.mark.parametrize("name", FAMILIES)
def test_families_that_the_zoo_lacks(tmp_path, name):
    (path,) = FAMILIES[name]().write(tmp_path / "model.gguf")
    assert off(path, "debian", "-c 32768 -np 2") == []


def test_mamba_with_zero_heads(tmp_path):
    model = archs.mamba2("Mamba", VOCAB, State(2048, 128, 32, 1), layer_count=8, embd=1024)
    (path,) = model.set({"attention.head_count": 0}).write(tmp_path / "model.gguf")
    assert off(path, "cpu-8646", "-c 4096 -np 4") == []


@pytest.mark.parametrize(
    ("name", "build", "flags"),
    [
        ("tiny-swa", "debian", "-c 16384 --swa-full"),
        ("tiny-swa", "cpu-7423", "-c 5000 -np 3 -ub 256 -ctk q4_0"),
        ("tiny-swa", "cpu-9222", "-c 16384 --override-kv gemma3.attention.sliding_window=int:2048"),
        ("tiny-hybrid", "cpu-8646", "-c 16384 -np 3"),
        ("tiny-moe", "cpu-9222", "-c 16384 -fa off"),
        ("gemma-4-e4b", "debian", "-c 32768"),
        ("tiny-compressed", "debian", "-c 32768 -np 4 -kvu -ub 512"),
        ("tiny-compressed", "debian", "-c 20000 -np 2 -ctk q8_0 --spec-type draft-dflash"),
        ("qwen3.8-flash-next", "debian", "-c 65536 -np 2 -ctk q8_0 -ub 512"),
        ("glm-5.3-flash", "debian", "-c 65536 -np 2 -kvu --spec-type draft-mtp -ub 512"),
        ("qwen3.6-27b-mtp", "cpu-9222", "-c 8192 -np 1 --spec-type draft-mtp --spec-draft-n-max 3"),
        ("glm-4.7-flash", "cpu-7423", "-c 8192"),
        ("nomic-embed-text-v1.5", "cpu-9222", "-c 8192 -b 8192 -ub 8192 --embeddings"),
    ],
)
def test_flags_that_move_memory(name, build, flags):
    assert off(support.zoo(name), build, flags) == []


def test_the_accuracy_benchmark_on_a_simulated_card():
    support.server("debian")  # skips where there is no such build
    command = [sys.executable, "-m", "benchmarks.accuracy", "tiny-swa"]
    result = subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout[:7]) == (0, "36 runs"), result.stdout + result.stderr
