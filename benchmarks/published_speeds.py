"""The speed estimate against published decode speeds: python -m benchmarks.published_speeds"""

from dataclasses import replace

from llamafit.core.machine import Device
from llamafit.core.units import GIB
from llamafit.planner.policy import solve
from llamafit.speed.timer import TurnTimer
from llamafit.speed.turn import Turn
from tests import support

# Device, backend, GB/s, cards, model, the published file's GiB where the zoo's quant differs,
# flags, and tokens per second. docs/figures.md has the sources.
ROWS = [
    ("RTX 4090", "CUDA", 1008, 1, "llama-3.1-8b", None, "", 130.58),
    ("Two RTX 3090", "CUDA", 936, 2, "llama-3.3-70b", None, "", 16.57),
    ("RX 7900 XTX", "ROCm", 960, 1, "qwen3-32b", 17.48, "", 26.07),
    ("DGX Spark", "CUDA", 273, 1, "gpt-oss-20b", None, "", 83.43),
    ("DGX Spark", "CUDA", 273, 1, "gpt-oss-120b", None, "", 58.72),
    ("DGX Spark", "CUDA", 273, 1, "qwen3-30b-a3b", 30.25, "", 61.06),
    ("M2 Ultra", "Metal", 800, 1, "glm-4.7-flash", 29.65, "", 59.58),
    ("Strix Halo", "Vulkan", 256, 1, "gpt-oss-120b", None, "", 55.57),
    ("RTX 2080", "CUDA", 448, 1, "qwen3-30b-a3b", None, "-ncmoe 36", 36.7),
    ("RTX 5060 Ti", "CUDA", 448, 1, "qwen3.5-35b-a3b", None, "-ncmoe 14", 52),
]


def estimate(backend, gbps, cards, name, size_gib, flags):
    model = support.model(name)
    if size_gib:
        scale = size_gib * GIB / model.size_bytes
        tensors = (t._replace(size_bytes=int(t.size_bytes * scale)) for t in model.tensors)
        model = replace(model, tensors=tuple(tensors))
    size = 24 * GIB if cards > 1 else 100 * GIB
    devices = (
        Device(f"GPU{i}", "", size, size, backend, bandwidth_gbps=gbps) for i in range(cards)
    )
    machine = replace(support.machine(), devices=tuple(devices))
    plan = solve(support.inputs(model, machine, f"-c 1024 {flags}"))
    return TurnTimer(plan.config, Turn(0, 1, 0)).estimate(plan.placement).generation_tps


def main():
    for device, *inputs, published in ROWS:
        ours = estimate(*inputs)
        label = f"{inputs[3]} {inputs[5]}"
        print(f"{device:<14}{label:<28}{published:7.1f}{ours:7.1f}{ours / published - 1:+7.0%}")


if __name__ == "__main__":
    main()
