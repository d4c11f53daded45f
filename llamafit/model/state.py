"""The recurrent state: what a block keeps of a conversation in place of a cache, or beside it."""

from llamafit.model.architectures import Architecture
from llamafit.model.header import Keys

INDEXED_RATIO = 4  # DeepSeek V4's finer compression, whose groups overlap and have an indexer
_USUAL_HEAD_SIZE = 128


def state_bytes_by_block(
    keys: Keys, traits: Architecture, ratios: list[int], index_widths: list[int]
) -> list[int]:
    """One slot's state in each block, should that block keep one. It is always f32."""
    if traits.compresses:
        widths = (keys("attention.key_length") + index_width for index_width in index_widths)
        return [4 * _compressor_floats(*pair) for pair in zip(ratios, widths, strict=True)]
    floats = _floats(keys, traits.state)
    with_ngrams = keys.listed("ple.layers")
    return [
        4 * (floats + (_ngram_floats(keys) if block in with_ngrams else 0))
        for block in range(len(ratios))
    ]


def state_width(keys: Keys, traits: Architecture) -> int:
    """The widest activation of a recurrent block."""
    if not traits.state:
        return 0
    if traits.state == "kda":
        return 3 * keys("attention.head_count") * keys("kda.head_dim", _USUAL_HEAD_SIZE)
    return _conv_width(keys) or 2 * keys("embedding_length")


def _conv_width(keys: Keys) -> int:
    return keys("ssm.inner_size") + 2 * keys("ssm.group_count") * keys("ssm.state_size")


def _floats(keys: Keys, kind: str | None) -> int:
    """llama_hparams::n_embd_r plus n_embd_s."""
    width, taps = keys("embedding_length"), max(keys("ssm.conv_kernel", 4) - 1, 0)
    heads = keys("attention.head_count")
    match kind:
        case "ssm":
            return taps * _conv_width(keys) + keys("ssm.state_size") * keys("ssm.inner_size")
        case "shortconv":
            return width * max(keys("shortconv.l_cache") - 1, 0)
        case "rwkv":
            return width * (keys("token_shift_count", 2) + keys("wkv.head_size"))
        case "kda":
            head = keys("kda.head_dim", _USUAL_HEAD_SIZE)
            return heads * head * (3 * taps + head)
        case "linear":
            return heads * keys("attention.key_length", _USUAL_HEAD_SIZE) ** 2
        case "unknown":
            return _guessed_floats(keys)
    return 0


def _guessed_floats(keys: Keys) -> int:
    """By the formula that the keys point to. With no such key, a hybrid would still pass for
    a plain model, and its checkpoints for empty: so it gets the state of linear attention."""
    signs = {
        "ssm": "ssm.inner_size",
        "kda": "kda.head_dim",
        "shortconv": "shortconv.l_cache",
        "rwkv": "wkv.head_size",
    }
    described = sum(_floats(keys, kind) for kind, key in signs.items() if keys(key))
    inner_width = max(keys("embedding_length"), keys("attention.head_count") * _USUAL_HEAD_SIZE)
    return described or inner_width * _USUAL_HEAD_SIZE


def _compressor_floats(ratio: int, width: int) -> int:
    """The keys and scores of the tokens that wait to be compressed (llama_dsv4_comp_state)."""
    overlap = 2 if ratio == INDEXED_RATIO else 1
    return 2 * (overlap * ratio) * (overlap * width)


def _ngram_floats(keys: Keys) -> int:
    """The history of the dilated convolution that follows an n-gram table."""
    taps = max(keys("ple.conv_kernel") - 1, 0) * keys("ple.ngram_size")
    return taps * keys("hyper_connection.count") * keys("embedding_length")
