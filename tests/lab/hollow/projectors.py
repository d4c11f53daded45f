"""The files that `--mmproj` loads: encoders for images and audio, as clip.cpp reads them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from .model import Model
from .writer import Value

Shapes = Mapping[str, tuple[int, ...]]

_MEL_BINS = 128


class Tower(NamedTuple):
    layers: int
    embd: int
    ff: int
    heads: int

    @property
    def attention(self) -> Shapes:
        return {f"attn_{part}": (self.embd, self.embd) for part in ("q", "k", "v", "out")}

    @property
    def norms(self) -> Shapes:
        return {"ln1": (self.embd,), "ln2": (self.embd,)}

    @property
    def ffn(self) -> Shapes:
        return {"ffn_up": (self.embd, self.ff), "ffn_down": (self.ff, self.embd)}

    @property
    def gated_ffn(self) -> Shapes:
        return {**self.ffn, "ffn_gate": (self.embd, self.ff)}


class Projector(Model):
    def __init__(self, base: Model) -> None:
        super().__init__("clip", f"{base.name} mmproj", mix="F16")
        self.metadata["general.type"] = "mmproj"
        self.text_embd = base.shapes["token_embd.weight"][0]

    def encoder(self, medium: str, kind: str, tower: Tower, keys: Mapping[str, Value]) -> None:
        common: dict[str, Value] = {
            "projector_type": kind,
            "projection_dim": self.text_embd,
            "embedding_length": tower.embd,
            "feed_forward_length": tower.ff,
            "block_count": tower.layers,
            "attention.head_count": tower.heads,
            "attention.layer_norm_epsilon": 1e-6,
        }
        if medium == "vision":
            common |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        else:
            common["num_mel_bins"] = _MEL_BINS
        self.set({f"has_{medium}_encoder": True})
        self.set({f"{medium}.{key}": value for key, value in {**common, **keys}.items()})

    def weights(self, shapes: Shapes, biased: bool = False) -> None:
        for name, shape in shapes.items():
            self.add(f"{name}.weight", *shape)
            if biased:
                self.add(f"{name}.bias", shape[-1])

    def blocks(self, prefix: str, tower: Tower, *parts: Shapes, biased: bool = False) -> None:
        for index in range(tower.layers):
            for part in parts:
                self.weights({f"{prefix}.blk.{index}.{n}": s for n, s in part.items()}, biased)


def gemma3(base: Model, tower: Tower, image: int, patch: int = 14) -> Model:
    """SigLIP, which takes every image at one size."""
    file, embd = Projector(base), tower.embd
    file.encoder("vision", "gemma3", tower, {"image_size": image, "patch_size": patch})
    # Files of that age name their type for both media at once.
    file.omit("vision.projector_type").set({"projector_type": "gemma3", "use_gelu": True})
    file.weights({"mm.input_projection": (file.text_embd, embd), "mm.soft_emb_norm": (embd,)})
    file.weights({"v.position_embd": (embd, (image // patch) ** 2)})
    file.weights({"v.patch_embd": (patch, patch, 3, embd), "v.post_ln": (embd,)}, biased=True)
    file.blocks("v", tower, tower.norms, tower.attention, tower.ffn, biased=True)
    return file


def gemma4(base: Model, tower: Tower, audio: Tower | None = None) -> Model:
    file, embd = Projector(base), tower.embd
    file.encoder("vision", "gemma4v", tower, {"image_size": 224, "patch_size": 16})
    file.weights({"mm.input_projection": (embd, file.text_embd)})
    file.weights({"v.patch_embd": (16, 16, 3, embd), "v.position_embd": (embd, 10240, 2)})
    file.add("v.std_bias", embd)
    file.add("v.std_scale", embd)
    norms = dict.fromkeys(("attn_post_norm", "ffn_post_norm"), (embd,))
    norms |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (embd // tower.heads,))
    file.blocks("v", tower, tower.norms, norms, tower.attention, tower.gated_ffn)
    if audio:
        _add_conformer(file, audio)
    return file


def _add_conformer(file: Projector, tower: Tower) -> None:
    embd, out = tower.embd, 1536
    file.encoder("audio", "gemma4a", tower, {})
    file.weights({"a.conv1d.0": (3, 3, 1, 128), "a.conv1d.0.norm": (128,)})
    file.weights({"a.conv1d.1": (3, 3, 128, 32), "a.conv1d.1.norm": (32,)})
    file.weights({"a.input_projection": (1024, embd)})
    file.weights({"mm.a.input_projection": (out, file.text_embd)})
    file.weights({"a.pre_encode.out": (embd, out)}, biased=True)
    names = "ffn_norm ffn_norm_1 ffn_post_norm ffn_post_norm_1 attn_pre_norm attn_post_norm ln2"
    parts: dict[str, tuple[int, ...]] = dict.fromkeys(names.split(), (embd,))
    parts |= {"conv_norm": (embd,), "norm_conv": (embd,), "conv_dw": (5, embd)}
    parts |= {"conv_pw1": (embd, 2 * embd), "conv_pw2": (embd, embd), "attn_k_rel": (embd, embd)}
    parts |= {"ffn_up_1": (embd, tower.ff), "ffn_down_1": (tower.ff, embd)}
    parts["per_dim_scale"] = (embd // tower.heads,)
    file.blocks("a", tower, parts, tower.attention, tower.ffn)
    file.overrides["*.conv_dw.weight"] = Type.F32


def gemma4_unified(base: Model) -> Model:
    """Gemma 4 12B has no encoders: it projects patches and sound samples directly."""
    file = Projector(base)
    embd, pixels, samples = file.text_embd, 48 * 48 * 3, 640
    keys: dict[str, Value] = {"image_size": 224, "patch_size": 16}
    file.encoder("vision", "gemma4uv", Tower(0, embd, 0, 0), keys)
    file.encoder("audio", "gemma4ua", Tower(0, samples, 0, 0), {})
    norms = {"v.patch_norm.1": (pixels,), "v.patch_norm.2": (embd,), "v.patch_norm.3": (embd,)}
    file.weights({**norms, "v.patch_embd": (pixels, embd)}, biased=True)
    file.weights({"v.position_embd": (embd, 1120, 2), "mm.input_projection": (embd, embd)})
    file.weights({"mm.a.input_projection": (samples, embd)})
    return file


def _add_qwen_merger(file: Projector, embd: int, patch: int) -> None:
    file.add("v.patch_embd.weight", patch, patch, 3, embd)
    file.add("v.patch_embd.weight.1", patch, patch, 3, embd)
    file.weights({"mm.0": (4 * embd, 4 * embd), "mm.2": (4 * embd, file.text_embd)}, biased=True)
    file.weights({"v.post_ln": (embd,)}, biased=True)


def qwen25(base: Model, tower: Tower) -> Model:
    """Most of its blocks attend within windows, through a mask over all pairs of patches."""
    file = Projector(base)
    keys: dict[str, Value] = {"image_size": 560, "patch_size": 14, "n_wa_pattern": 8}
    file.encoder("vision", "qwen2.5vl_merger", tower, keys)
    _add_qwen_merger(file.set({"use_silu": True}), tower.embd, patch=14)
    file.blocks("v", tower, tower.norms)
    file.blocks("v", tower, tower.attention, tower.gated_ffn, biased=True)
    return file


def qwen3(base: Model, tower: Tower) -> Model:
    """The encoder of Qwen3-VL, and of Qwen3.5 and later."""
    file, embd = Projector(base), tower.embd
    keys: dict[str, Value] = {"image_size": 768, "patch_size": 16, "spatial_merge_size": 2}
    file.encoder("vision", "qwen3vl_merger", tower, keys)
    _add_qwen_merger(file.set({"use_gelu": True}), embd, patch=16)
    file.add("v.patch_embd.bias", embd)
    file.weights({"v.position_embd": (embd, 48 * 48)})
    attention = {"attn_qkv": (embd, 3 * embd), "attn_out": (embd, embd)}
    file.blocks("v", tower, tower.norms, attention, tower.ffn, biased=True)
    return file


def pixtral(base: Model, tower: Tower) -> Model:
    """With the patch merger of Mistral Small 3."""
    file, embd = Projector(base), tower.embd
    keys: dict[str, Value] = {"image_size": 1540, "patch_size": 14, "spatial_merge_size": 2}
    file.encoder("vision", "pixtral", tower, keys)
    file.set({"use_silu": True})
    file.weights({"v.patch_embd": (14, 14, 3, embd), "v.pre_ln": (embd,)})
    file.weights({"mm.input_norm": (embd,), "mm.patch_merger": (4 * embd, embd)})
    file.weights({"mm.1": (embd, file.text_embd), "mm.2": (file.text_embd, file.text_embd)})
    file.add("v.token_embd.img_break", file.text_embd)
    file.blocks("v", tower, tower.norms, tower.attention, tower.gated_ffn)
    return file


def _add_whisper_blocks(file: Projector, tower: Tower) -> None:
    file.weights({"a.position_embd": (tower.embd, 1500)})
    file.weights({"a.post_ln": (tower.embd,)}, biased=True)
    file.blocks("a", tower, tower.norms, tower.attention, tower.ffn, biased=True)
    for index in range(tower.layers):
        del file.shapes[f"a.blk.{index}.attn_k.bias"]


def ultravox(base: Model, tower: Tower) -> Model:
    """Whisper's encoder, which Voxtral and Qwen2-Audio have too."""
    file, embd, stack, hidden = Projector(base), tower.embd, 8, 4096
    file.encoder("audio", "ultravox", tower, {"projector.stack_factor": stack})
    for index, channels in ((1, _MEL_BINS), (2, embd)):
        file.add(f"a.conv1d.{index}.weight", 3, channels, embd)
        file.add(f"a.conv1d.{index}.bias", 1, embd)
    file.overrides["a.conv1d.*.weight"] = Type.F16
    _add_whisper_blocks(file, tower)
    file.weights({"mm.a.norm_pre": (stack * embd,), "mm.a.mlp.1": (stack * embd, hidden)})
    file.weights({"mm.a.norm_mid": (hidden // 2,), "mm.a.mlp.2": (hidden // 2, file.text_embd)})
    return file


def qwen3_audio(base: Model, tower: Tower) -> Model:
    file, embd, channels = Projector(base), tower.embd, 480
    file.encoder("audio", "qwen3a", tower, {})
    for index, inputs in ((1, 1), (2, channels), (3, channels)):
        file.add(f"a.conv2d.{index}.weight", 3, 3, inputs, channels)
        file.add(f"a.conv2d.{index}.bias", 1, 1, channels)
    file.weights({"a.conv_out": (channels * _MEL_BINS // 8, embd)})
    _add_whisper_blocks(file, tower)
    file.weights({"mm.a.mlp.1": (embd, embd), "mm.a.mlp.2": (embd, file.text_embd)}, biased=True)
    return file
