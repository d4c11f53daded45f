"""Facts about each architecture that are in llama.cpp's code instead of the GGUF file.

Mirrors `load_arch_hparams` and `llama_model::create_memory`. An architecture that is not listed
here is overestimated, and then corrected by the probe.
"""

from typing import Literal, NamedTuple


class Architecture(NamedTuple):
    # Sliding windows. Every block has one except the last of each period (the first if
    # dense_first).
    slides: bool = False
    period: int = 0  # 0: the metadata gives the pattern; 1: every block
    dense_first: bool = False
    default_window: int = 0
    fixed_window: int = 0  # replaces the file's window size, unless that is 0
    slides_with_blocks: int = 0  # only the variant with this many blocks has a window

    # Recurrent state: its formula, and which blocks have it instead of a KV cache ("beside": every
    # block has both).
    state: Literal["ssm", "shortconv", "rwkv", "kda", "linear", "unknown"] | None = None
    recurrent: Literal["all", "no heads", "no heads or FFN", "interval", "beside"] = "no heads"
    interval: int = 4  # every Nth block has attention, unless the file says otherwise

    # Sparse attention: an indexer picks the cells to attend to, and caches its own keys.
    index_keys: int = 0  # per cell
    compresses: bool = False  # in addition to its window, a block keeps one cell per several tokens

    cache: bool = True
    cached_blocks: int = 0  # only this many blocks have a cache; later blocks share theirs
    keys_are_values: bool = False  # there is no V cache
    never_shares_cache: bool = False  # even with -kvu, every slot gets its own full-size cache
    flash: bool = True
    has_rope: bool = True  # without it, a shift only renumbers the cells
    shifts: bool = True  # False: the server turns off --context-shift and cache reuse
    rolls_back: bool = False  # keeps a state per drafted token
    skips_unused_nextn: bool = False
    reloads_embedding: bool = False  # a tied output is a second copy even on the host
    needs_f16: bool = False  # loses a lot of quality with a q8_0 cache
    needs_rotation: bool = False  # the same, unless the build rotates a quantized cache
    needs_probe: bool = False  # has buffers that llamafit's formulas were not checked against

    # Drafts that only work together with their main model.
    draft_kind: str = ""  # the --spec-type that runs it
    borrows_cache: bool = False  # attends to the main model's last KV caches


def _each(names: str, architecture: Architecture) -> dict[str, Architecture]:
    return dict.fromkeys(names.split(), architecture)


_PLAIN = """
    apertus arcee arctic baichuan bailingmoe bitnet chameleon chatglm codeshell cogvlm command-r
    dbrx deci deepseek deepseek2-ocr dots1 ernie4_5 ernie4_5-moe exaone falcon gemma gptneox
    granite granitemoe grovemoe hunyuan-dense hunyuan-moe hunyuan_vl internlm2 jais2 llama
    maincoder minicpm minicpm3 minimax-m2 mistral3 nemotron olmo olmoe openelm orion paddleocr
    pangu-embedded phi2 phi3 phimoe plamo plm qwen qwen2 qwen2moe qwen2vl qwen3 qwen3moe qwen3vl
    qwen3vlmoe seed_oss smollm3 stablelm starcoder starcoder2 xverse hrm_text hy_v3 k2-horizon
    llama-embed nanbeige pockettts qwen3tts talkie
"""
_NO_CACHE = """
    bert dream eurobert gemma-embedding gemma-embedding2 jina-bert-v2 jina-bert-v3 llada llada-moe
    modern-bert neo-bert nomic-bert nomic-bert-moe rnd1 t5encoder wavtokenizer-dec
"""
_PERIOD_4 = Architecture(slides=True, period=4)
_DEEPSEEK_WINDOWS = Architecture(slides=True, period=1, keys_are_values=True)
_INDEXED = Architecture(index_keys=1, needs_probe=True)

ARCHITECTURES = {
    **_each(_PLAIN, Architecture()),
    **_each(_NO_CACHE, Architecture(cache=False)),
    **_each("bailingmoe2 deepseek2 glm4 glm4moe mistral4", Architecture(skips_unused_nextn=True)),
    **_each("bloom gpt2 gptj jais mpt refact", Architecture(has_rope=False)),
    "grok": Architecture(flash=False),
    # Sliding windows
    "gemma2": Architecture(slides=True, period=2, default_window=4096),
    "gemma3": Architecture(slides=True, period=6),
    "gemma3n": Architecture(slides=True, period=5, cached_blocks=20),
    "gemma4": Architecture(slides=True, needs_f16=True, reloads_embedding=True),
    "gpt-oss": Architecture(slides=True, period=2, needs_rotation=True),
    "plamo3": Architecture(slides=True, period=8),
    **_each("afmoe cohere2 limite mellum muse-glimmer olmo2", _PERIOD_4),
    "exaone-moe": _PERIOD_4._replace(skips_unused_nextn=True),
    "exaone4": _PERIOD_4._replace(default_window=4096, slides_with_blocks=64),
    "llama4": _PERIOD_4._replace(default_window=8192, fixed_window=8192),
    **_each("cohere2moe laguna", _PERIOD_4._replace(dense_first=True)),
    "smallthinker": _PERIOD_4._replace(dense_first=True, fixed_window=4096),
    **_each("granite_swa maple mimo2 spark2_5", Architecture(slides=True)),
    "step35": Architecture(slides=True, shifts=False),
    # Recurrent and hybrid
    **_each("mamba mamba2", Architecture(state="ssm", recurrent="all")),
    **_each("granitehybrid plamo2", Architecture(state="ssm")),
    "jamba": Architecture(state="ssm", has_rope=False),
    "falcon-h1": Architecture(state="ssm", recurrent="beside"),
    **_each(
        "nemotron_h nemotron_h_moe",
        Architecture(state="ssm", recurrent="no heads or FFN", has_rope=False, rolls_back=True),
    ),
    **_each(
        "qwen35 qwen35moe qwen3next",
        Architecture(state="ssm", recurrent="interval", rolls_back=True),
    ),
    **_each(
        "lfm2 lfm2moe", Architecture(slides=True, period=1, state="shortconv", rolls_back=True)
    ),
    **_each("arwkv7 rwkv6 rwkv6qwen2 rwkv7", Architecture(state="rwkv", recurrent="all")),
    "kimi-linear": Architecture(state="kda", has_rope=False),
    **_each("bailingmoe3 kimi-k3", Architecture(state="kda", rolls_back=True)),
    "minimax-01": Architecture(state="linear", recurrent="interval", interval=8),
    # Sparse attention
    "qwen4exp": Architecture(state="ssm", recurrent="interval", rolls_back=True, index_keys=2),
    "glm5-next": Architecture(state="kda", rolls_back=True, index_keys=3),
    "deepseek4": _DEEPSEEK_WINDOWS._replace(
        index_keys=1, compresses=True, shifts=False, never_shares_cache=True, rolls_back=True
    ),
    **_each("deepseek32 glm-dsa hy_v4", _INDEXED._replace(skips_unused_nextn=True)),
    "dots3note": _INDEXED._replace(slides=True),
    "minimax-m3": _INDEXED._replace(index_keys=2),
    # Drafts
    "dflash": Architecture(slides=True, draft_kind="draft-dflash"),
    "eagle3": Architecture(draft_kind="draft-eagle3"),
    "gemma4-assistant": Architecture(slides=True, draft_kind="draft-mtp", borrows_cache=True),
}
# A DFlash or DSpark draft for DeepSeek V4 uses that model's block type.
DEEPSEEK_DFLASH = _DEEPSEEK_WINDOWS._replace(draft_kind="draft-dflash")

# The worst case: every block has both a full KV cache and a recurrent state.
UNKNOWN = Architecture(
    state="unknown", recurrent="beside", rolls_back=True, index_keys=3, needs_probe=True
)

# Those whose own NextN blocks the server can run (graph_mtp).
_WITH_MTP = """
    bailingmoe3 cohere2moe deepseek2 deepseek32 deepseek4 glm-dsa glm4moe glm5-next hy_v3 mimo2
    nemotron_h_moe qwen35 qwen35moe qwen3next qwen4exp step35
"""
MTP_ARCHITECTURES = frozenset(_WITH_MTP.split())
FIRST_MTP_ARCHITECTURES = frozenset(("qwen35", "qwen35moe"))
# Those whose memory with MTP the gauntlet tests, since the probe does not report all of it.
TESTED_MTP_ARCHITECTURES = FIRST_MTP_ARCHITECTURES | {"glm4moe", "glm5-next"}
