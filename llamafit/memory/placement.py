"""Where the layers go (`Placement`), each device's role, and memory use by place (`Usage`)."""

from collections import Counter
from typing import NamedTuple

from llamafit.hardware.machine import Device
from llamafit.memory.configuration import Configuration
from llamafit.memory.weights import MovableTensor

# Bytes by place (a device's name, or HOST) and kind of item.
Usage = Counter[tuple[str, str]]


def bytes_at(usage: Usage, place: str) -> int:
    return sum(size for (where, _), size in usage.items() if where == place)


class Placement(NamedTuple):
    """Layers from `first` on go to the devices in order; the rest stay on the host."""

    devices: tuple[Device, ...]
    counts: tuple[int, ...]
    first: int
    moved: tuple[MovableTensor, ...] = ()  # tensors that an override moves from their device to RAM
    pipelined: bool = False
    # --tensor-split under -sm row or tensor: each device's share of every layer.
    shares: tuple[float, ...] = ()

    @property
    def end(self) -> int:
        return self.first + sum(self.counts)

    @property
    def main_gpu(self) -> Device | None:
        """The first local GPU. It prepares the inputs, and does every upload."""
        return next((device for device in self.devices if not device.traits.is_remote), None)

    @property
    def busy_device_count(self) -> int:
        """The number of devices that hold layers, or slices of them."""
        return len([part for part in self.shares or self.counts if part])

    def ranges(self) -> list[tuple[Device, int, int]]:
        ranges, start = [], self.first
        for device, count in zip(self.devices, self.counts, strict=True):
            ranges.append((device, start, start + count))
            start += count
        return ranges


class DeviceRole(NamedTuple):
    """The parts of a device's job, other than running its layers, that affect its buffer sizes."""

    main_gpu: bool = False  # it is `Placement.main_gpu`, whatever -mg says
    own_inputs: bool = False  # it runs a whole graph by itself: under -sm tensor, or for MTP
    idle: bool = False  # has no layers
    output: bool = False  # holds the output layer
    pipelined: bool = False
    # For long prompts the main GPU also does the host's work, on copies of the host's tensors.
    copied_bytes: int = 0
    copies_cache: bool = False
    copies_output: bool = False
    copies_nextn: bool = False  # MTP then runs here too

    @property
    def prepares_inputs(self) -> bool:
        return self.main_gpu or self.own_inputs

    @property
    def computes_logits(self) -> bool:
        return self.output or self.copies_output


def ram_weight_bytes(config: Configuration, placement: Placement) -> int:
    """The weights in RAM that a fully offloaded plan would have on a GPU."""
    layout = config.layout
    on_devices = layout.size_before[placement.end] - layout.size_before[placement.first]
    moved = sum(tensor.size_bytes for tensor in placement.moved)
    return layout.size_before[-1] - on_devices + moved + layout.overridden_bytes


def without_gpus(config: Configuration) -> Placement:
    return Placement((), (), config.layer_count)


def offloaded_range(config: Configuration, gpu_layers: int | None) -> tuple[int, int]:
    """The first layer that -ngl offloads, and the one after the last (load_tensors)."""
    end = config.layer_count
    if gpu_layers is None or gpu_layers >= end:
        return 0, end
    if not config.build.counts_output_layer_first:
        end -= 1
    return max(end - gpu_layers, 0), end
