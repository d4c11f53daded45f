"""What the real server can still do with MTP. llamafit may turn it on only if nothing is lost."""

import base64
import os
import shlex

from llamafit.llamacpp.build import read_server
from tests import support
from tests.lab.hollow import archs, projectors
from tests.lab.hollow.blocks import Dims, State
from tests.lab.hollow.vocab import Vocab

VOCAB = Vocab("gpt2", 2048, 1700, "qwen2")
# A tool call starts with one character, so that a bias can make a model without weights call one.
TEMPLATE = """\
{%- if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}
{%- for call in message.tool_calls or [] -%}
@{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }};
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
TOOL = {"name": "wave", "parameters": {"type": "object", "properties": {}}}
PROMPT = list(range(40, 240))
# Without weights the draft always guesses #, so some of this text is accepted and some is not.
MIXED_TEXT = "####a##b######c"


def write_files(folder):
    dims, state = Dims(4, 256, 256, 4, 4, 64, 32768), State(inner=256, size=64, heads=4, groups=2)
    model = archs.qwen35("Tiny MTP", VOCAB, dims, state, nextn=True)
    model.write(folder / "model.gguf")
    archs.lora(archs.qwen35("Tiny", VOCAB, dims, state), rank=16).write(folder / "lora.gguf")
    projector = projectors.gemma3(model, projectors.Tower(1, 64, 64, 4), image=224)
    projector.write(folder / "mmproj.gguf")
    (folder / "template.jinja").write_text(TEMPLATE)


def complete(server, **fields):
    body = {"prompt": PROMPT, "temperature": 0, "grammar": f'root ::= "{MIXED_TEXT}"'}
    return server.call("/completion", body | fields)


def chat(server, content="Hello", favourites="#", **fields):
    """The model says the first of its favourite tokens that it may."""
    ids = (server.call("/tokenize", {"content": text})["tokens"][-1] for text in favourites)
    body = {
        "messages": [{"role": "user", "content": content}],
        "logit_bias": [[token, 90 - 10 * rank] for rank, token in enumerate(ids)],
        "temperature": 0,
        "max_tokens": 12,
    }
    return server.call("/v1/chat/completions", body | fields)["choices"][0]


def tool_call(server):
    tools = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"}
    reply = chat(server, favourites='@}":,', max_tokens=100, **tools)
    return reply["message"]["tool_calls"][0]["function"]


def image(server):
    pixels = base64.b64encode(b"P5 64 64 255\n" + bytes(64 * 64)).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/pgm;base64,{pixels}"}}
    return chat(server, [part])["message"]["content"]


def several_slots(server):
    replies = complete(server, prompt=[PROMPT[start:] for start in range(4)])
    assert len({reply["id_slot"] for reply in replies}) == 4
    return [reply["content"] for reply in replies]


def saved_slot(server):
    """The tokens that a restored slot does not read again, and the reply that follows."""
    complete(server, id_slot=1, n_predict=1)
    server.call("/slots/1?action=save", {"filename": "slot.bin"})
    server.call("/slots/2?action=restore", {"filename": "slot.bin"})
    reply = complete(server, id_slot=2, prompt=[*PROMPT, 50, 51])
    return reply["timings"]["cache_n"], reply["content"]


def logprobs(server):
    tokens = chat(server, logprobs=True, top_logprobs=3)["logprobs"]["content"]
    return [(round(token["logprob"], 2), len(token["top_logprobs"])) for token in tokens]


def answers(server):
    return {
        "chat": chat(server)["message"]["content"],
        "tools": tool_call(server),
        "grammar": complete(server)["content"],
        "logprobs": logprobs(server),
        "several slots": several_slots(server),
        "saved slot": saved_slot(server),
        "LoRA": complete(server, lora=[{"id": 0, "scale": 0.5}])["content"],
        "image": image(server),
    }


def test_a_server_with_mtp_answers_as_one_without(debian, tmp_path):
    write_files(tmp_path)
    line = "-m model.gguf --mmproj mmproj.gguf --lora lora.gguf --chat-template-file template.jinja"
    argv = [debian, *shlex.split(line), "--slot-save-path", ".", "-c", "4096", "-t", "1"]
    found = {}
    for kind in ("none", "draft-mtp"):
        with support.serving([*argv, "--spec-type", kind], tmp_path, cwd=tmp_path) as server:
            assert server.started(), server.log.read_text()
            assert bool(complete(server)["timings"].get("draft_n")) == (kind != "none")
            found[kind] = answers(server)
    without, with_mtp = found.values()
    assert without["grammar"] == MIXED_TEXT and without["tools"]["name"] == "wave"
    assert without["saved slot"][0] == len(PROMPT) and without["image"] == "#" * 12

    lost = [name for name in without if with_mtp[name] != without[name]]
    build = read_server(debian, os.environ).capabilities
    assert lost == ([] if build.drafts_keep_logprobs else ["logprobs"])
