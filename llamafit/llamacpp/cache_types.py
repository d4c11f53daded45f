"""The types that a KV cache can have."""

# What -ctk and -ctv take, with the bytes of 32 elements. `gguf` has no f8_e4m3.
CACHE_TYPES = {
    "f32": 128, "f16": 64, "bf16": 64, "q8_0": 34, "f8_e4m3": 32,
    "q5_1": 24, "q5_0": 22, "q4_1": 20, "q4_0": 18, "iq4_nl": 18,
}  # fmt: skip


def bytes_of_32(type_name: str) -> int:
    """The bytes per 32 elements. A fork's own type counts as f16 until a probe measures it."""
    return CACHE_TYPES.get(type_name, CACHE_TYPES["f16"])


def is_quantized(type_name: str) -> bool:
    return type_name.lower() not in ("f32", "f16", "bf16")
