"""The requests with which `check` drives a server to the peak memory use of its plan."""

import base64
import io
import math
import struct
import wave
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from llamafit.memory.images import image_tokens
from llamafit.memory.late_graphs import allows_shift, can_shift, has_room_for_shift
from llamafit.memory.outputs import only_embeds
from llamafit.model.addons import Projector
from llamafit.planner.choices import needs_whole_input
from llamafit.planner.plan import Plan
from llamafit.units import MIB

# With slot selection by similarity off, each request saves the slot's prompt before reusing the
# slot. So prompts that differ only in their last token fill the prompt cache at almost no cost.
SERVER_FLAGS = (("--slot-prompt-similarity", "0"), ("--no-cache-idle-slots",))
_MAX_SAVED_PROMPTS = 512

_TURN_TOKENS = 72  # the server makes no checkpoint within 64 tokens of the last
_SPARE_TOKENS = 16
_TEMPLATE_TOKENS = 256  # around an image, with those that end its rows
_MOST_IMAGE_SIDE = 4096
_RECORDING_S, _RECORDING_TOKENS, _SAMPLE_RATE = 30, 2048, 16000
_NGRAM_TOKENS = 32  # longer than the n-gram by which a draft is looked up
_ASCII_TOKEN = 24  # a whole character, even if the low token ids are bytes


class Step(NamedTuple):
    stage: str
    path: str
    body: dict[str, Any]
    work: int  # roughly the number of tokens to process


def steps(plan: Plan) -> Iterator[Step]:
    config = plan.config
    longest = max(min(plan.snapshot.slot_tokens, config.model.trained_context) - _SPARE_TOKENS, 1)
    if not config.generates:
        yield from _embeddings(plan, longest)
        return
    yield from _features(plan, longest)
    yield from _long_conversations(plan, longest)


def _embeddings(plan: Plan, longest: int) -> Iterator[Step]:
    config = plan.config
    count = min(longest, config.ubatch)
    # With unified KV, the inputs of all slots must fit in the cache together.
    max_inputs = plan.snapshot.total_tokens // count if config.model.has_kv else config.cache.slots
    inputs = [_tokens(plan, slot, count) for slot in range(min(config.cache.slots, max_inputs))]
    yield Step("Embedding", "/embedding", {"content": inputs}, count * len(inputs))
    if longest > count and not needs_whole_input(plan.inputs):
        yield Step("Embedding", "/embedding", {"content": [_tokens(plan, 7, longest)]}, longest)
    if not only_embeds(config):
        yield _completion("Asking for text", _tokens(plan, 300, count), count)


def _features(plan: Plan, longest: int) -> Iterator[Step]:
    """A request for each feature that allocates memory on first use, at any conversation length."""
    config, slots = plan.config, plan.config.cache.slots
    share = max(min(plan.snapshot.total_tokens // slots, longest), 2)
    if config.projector:
        yield from _media(plan, config.projector.projector, longest)
    if slots > 1:
        prompts = [_tokens(plan, 400 + slot, 2) for slot in range(slots)]
        yield _completion("Answering in every slot", prompts, 4 * slots, n_predict=4)
    if config.speculation:
        yield _drafting(
            plan, max(config.speculation.tokens, config.speculation.ngram_tokens), share
        )
    if config.loras:
        count = min(config.ubatch, longest)
        other_scale = [{"id": 0, "scale": 0.5}]
        yield _completion("Changing adapters", _tokens(plan, 500, count), count, lora=other_scale)
    chunk = plan.inputs.settings.cache_reuse or _SPARE_TOKENS
    if has_room_for_shift(config) and allows_shift(config) and chunk + 3 * _SPARE_TOKENS < longest:
        history = _tokens(plan, 600, chunk + 3 * _SPARE_TOKENS)
        without_middle = history[:_SPARE_TOKENS] + history[2 * _SPARE_TOKENS :]
        stage = "Reusing a part of the cache"
        for prompt in (history, [*without_middle, history[0]]):
            yield _completion(stage, prompt, len(prompt), id_slot=0, n_cache_reuse=chunk)


def _media(plan: Plan, projector: Projector, longest: int) -> Iterator[Step]:
    """The largest image that a slot holds, and a recording, as far as the projector takes them."""
    if projector.vision and projector.images:
        tokens = image_tokens(projector, plan.inputs.settings, plan.inputs.build)
        tokens = max(min(tokens, longest - _TEMPLATE_TOKENS), 1)
        pixels = tokens * projector.images.patches_per_token * projector.vision.input_width // 3
        side = min(math.isqrt(pixels), _MOST_IMAGE_SIDE)
        url = f"data:image/png;base64,{base64.b64encode(_black_png(side)).decode()}"
        yield _chat("Encoding an image", {"type": "image_url", "image_url": {"url": url}}, tokens)
    if projector.audio and longest >= _RECORDING_TOKENS:
        audio = {"data": base64.b64encode(_silent_wav()).decode(), "format": "wav"}
        part = {"type": "input_audio", "input_audio": audio}
        yield _chat("Encoding a recording", part, _RECORDING_TOKENS)


def _chat(stage: str, part: dict[str, Any], tokens: int) -> Step:
    body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
    return Step(stage, "/v1/chat/completions", body, max(tokens, 1024))


def _drafting(plan: Plan, drafted: int, room: int) -> Step:
    """A request that makes every slot draft at full length, by repeating one token."""
    token, slots = _token(plan, _ASCII_TOKEN), plan.config.cache.slots
    count = max(min(2 * drafted + _NGRAM_TOKENS, room // 2), 1)
    repeating = {"n_predict": count, "logit_bias": [[token, 1000]]}
    return _completion("Drafting", [[token] * count] * slots, 2 * count * slots, **repeating)


def _long_conversations(plan: Plan, longest: int) -> Iterator[Step]:
    """Requests that fill the checkpoints, the prompt cache and the context."""
    cache = plan.config.cache
    share = max(min(plan.snapshot.total_tokens // cache.slots - _SPARE_TOKENS, longest), 2)
    history = _tokens(plan, 0, share)
    yield from _conversations(plan, history)
    if plan.limits.cache_ram_mib:
        for index in range(min(_prompts_to_fill(plan, share), _MAX_SAVED_PROMPTS)):
            ending = [_token(plan, index), _token(plan, index // 200)]
            yield _completion("Filling the prompt cache", history[:-2] + ending, _TURN_TOKENS)
    prompts = [_tokens(plan, 1 + stream, longest) for stream in range(cache.streams)]
    # A reply that passes the end of the context shifts it.
    reply = 2 * _SPARE_TOKENS if can_shift(plan.config) else 2
    yield _completion("Filling the context", prompts, longest * cache.streams, n_predict=reply)
    for slot in range(cache.slots):  # saves the largest possible entry in the prompt cache
        yield _completion("Filling the context", _tokens(plan, 300 + slot, 4), 4)


def _prompts_to_fill(plan: Plan, tokens: int) -> int:
    """How many prompts of this length overflow the prompt cache."""
    entry_bytes = plan.snapshot.entry_bytes(tokens, min(plan.limits.checkpoints, 1))
    return plan.limits.cache_ram_mib * MIB // max(entry_bytes, 1) + plan.candidate.slots + 1


def _conversations(plan: Plan, history: list[int]) -> Iterator[Step]:
    """One turn per checkpoint, at the end of the conversation, where checkpoints are largest."""
    turns = plan.limits.checkpoints if plan.snapshot.checkpoint_bytes else 0
    lengths = range(len(history), 0, -_TURN_TOKENS)[: turns + 1][::-1]
    for slot in range(plan.candidate.slots):
        for length in lengths:
            work = length if length == lengths[0] else _TURN_TOKENS
            yield _completion("Holding conversations", history[:length], work, id_slot=slot)


def _completion(stage: str, prompt: object, work: int, **more: object) -> Step:
    # Bias the reply, or the model may answer with half a character, which some builds refuse.
    body = {"prompt": prompt, "n_predict": 2, "logit_bias": [["a", 1000]], **more}
    return Step(stage, "/completion", body, work)


def _token(plan: Plan, number: int) -> int:
    """A plain-text token id. In every vocabulary, the low ids after the special tokens are text."""
    return (40 + number % 200) % max(plan.inputs.model.vocabulary, 1)


def _tokens(plan: Plan, seed: int, count: int) -> list[int]:
    return [_token(plan, seed + i * (seed % 7 + 1) + i * i // 97) for i in range(count)]


def _black_png(side: int) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    return png + chunk(b"IDAT", zlib.compress(bytes(side * (side + 1)))) + chunk(b"IEND", b"")


def _silent_wav() -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as recording:
        recording.setparams((1, 2, _SAMPLE_RATE, 0, "NONE", ""))
        recording.writeframes(bytes(2 * _SAMPLE_RATE * _RECORDING_S))
    return file.getvalue()
