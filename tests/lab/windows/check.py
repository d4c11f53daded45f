"""Runs llamafit as a Windows user would: DIR/run python check.py CHECKOUT ZOO [WORD...]

DIR is what `build` made, and a Linux llama-server must be on PATH. ZOO has tiny-dense.gguf and
qwen3-30b-a3b.gguf. With WORDs, only the checks whose names have one of them run.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from pip._vendor.distlib.scripts import ScriptMaker

CHECKOUT, ZOO = (Path(os.path.abspath(word)) for word in sys.argv[1:3])
TINY, LARGE = ZOO / "tiny-dense.gguf", ZOO / "qwen3-30b-a3b.gguf"
HOME = Path(tempfile.mkdtemp(prefix="José "))
LLAMAFIT, MODELS = HOME / "llamafit.exe", HOME / "my models"
MODEL = MODELS / "模型 (1).gguf"
PRETEND = ["--gpu", "3060", "--system-ram", "64G"]
LIMIT_S = 240
CHECKS = []
check = CHECKS.append


def run(*words, status=0, **options):
    done = subprocess.run([LLAMAFIT, *words], capture_output=True, timeout=LIMIT_S, **options)
    assert done.returncode == status, f"status {done.returncode}: {done.stderr[-300:]!r}"
    return done


def until(condition, what, limit_s=LIMIT_S):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline, what
        time.sleep(0.5)


def ask(port, path, body=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError):
        data = body and json.dumps(body).encode()
        return json.load(opener.open(f"http://127.0.0.1:{port}{path}", data, LIMIT_S))
    return None


@contextlib.contextmanager
def serving(*words, **options):
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    argv = [LLAMAFIT, "serve", *words, "-c", "512", "-t", "1", "--port", str(port)]
    with open(HOME / "serve.log", "w") as log:
        server = subprocess.Popen(argv, stdout=log, stderr=log, **options)
    try:
        until(lambda: server.poll() is not None or ask(port, "/health"), "it never answered")
        assert server.poll() is None, (HOME / "serve.log").read_bytes()[-300:]
        yield server, port
    finally:
        server.kill()


def through_cmd(line):
    """The arguments that a program gets when its printed line is pasted into cmd.exe."""
    show = f'"{sys.executable}" -S -c "import sys; print(ascii(sys.argv[1:]))" {line}'
    return subprocess.run(show, shell=True, capture_output=True, text=True).stdout


@check
def a_machine_file_in_utf_16_is_read():
    (HOME / "m.json").write_text(run("devices", "--json").stdout.decode(), "utf-16")
    run("explain", TINY, "--machine", HOME / "m.json")


@check
def explain_prints_a_chinese_name_to_a_cp1252_pipe():
    assert b"llama-server" in run("explain", MODEL).stdout


@check
def list_finds_a_model_under_spaces():
    assert json.dumps(MODEL.stem).encode() in run("list", MODELS, "--json").stdout


@check
def list_takes_a_tilde_as_the_readme_has_it():
    run("list", f"~/{MODELS.name}", env=os.environ | {"USERPROFILE": str(HOME)})


@check
def serve_answers_and_a_kill_takes_the_server_too():
    with serving(MODEL) as (server, port):
        assert ask(port, "/completion", {"prompt": "a", "n_predict": 2}), "no reply"
        assert b"in use" in run("serve", TINY, "--port", str(port), status=1).stderr
        server.kill()
        until(lambda: not ask(port, "/health"), "the server is an orphan", 30)


@check
def ctrl_c_lets_the_server_shut_down():
    press = "import ctypes, sys; k = ctypes.windll.kernel32; k.FreeConsole(); "
    press += "k.AttachConsole(int(sys.argv[1])); k.GenerateConsoleCtrlEvent(0, 0)"
    with serving(TINY, creationflags=subprocess.CREATE_NO_WINDOW) as (server, _):  # its own console
        subprocess.run([sys.executable, "-c", press, str(server.pid)], capture_output=True)
        assert server.wait(60) == 0, f"status {server.returncode}"
        assert b"cleaning up" in (HOME / "serve.log").read_bytes()


@check
def the_router_loads_a_model_from_its_preset():
    with serving("--models-dir", MODELS) as (_, port):
        assert ask(port, "/completion", {"model": MODEL.stem, "prompt": "a", "n_predict": 2})


@check
def check_holds():
    run("check", TINY, "-c", "256", "-np", "1", "-t", "1")


@check
def a_printed_command_can_be_pasted_into_cmd():
    words = ["flags", LARGE, *PRETEND, "-ot", "ffn_(up|down)_exps=CPU,^output=CPU", "-ngl", "8"]
    line = run(*words, "--dry-run").stdout.decode().strip()
    assert "(up|down)_exps=CPU,^output" in through_cmd(line), line


@check
def a_named_server_folder_beats_the_current_one():
    server = Path(shutil.which("llama-server"))
    (other := HOME / "other build").mkdir()
    shutil.copy(server, other)
    line = run("serve", TINY, "--server", server.parent, "--dry-run", cwd=other).stdout.decode()
    assert line.startswith(str(server.parent)), line


@check
def llama_swap_gets_a_full_path_to_the_server():
    server = Path(shutil.which("llama-server"))
    text = run("config", "llama-swap", MODELS, cwd=server.parent).stdout.decode()
    assert str(server.parent) in text, text.partition("cmd: |")[2].split()[0]


@check
def every_kind_of_word_survives_cmd():
    words = ["%PATH%", '{"a":"b|c"}', "a&b", "(1)", "my dir\\", "", "^$", "1,2"]
    aliases = [word for alias in words for word in ("--tags", alias)]
    line = run("flags", TINY, *PRETEND, *aliases, "--dry-run").stdout.decode().strip()
    assert ascii(aliases)[1:-1] in through_cmd(line), line


@check
def a_wildcard_is_expanded():
    assert json.dumps(MODEL.stem).encode() in run("list", "*.gguf", "--json", cwd=MODELS).stdout


@check
def output_writes_utf_8():
    run("config", "router", MODELS, "--output", HOME / "models.ini")
    assert f"[{MODEL.stem}]" in (HOME / "models.ini").read_text("utf-8")


@check
def a_missing_dll_is_named():
    (server := HOME / "broken.bat").write_text("@exit -1073741515")  # 0xC0000135
    assert b"lacks a DLL" in run("devices", "--server", server, status=4).stderr


@check
def a_closed_pipe_is_no_error():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([LLAMAFIT, "explain", LARGE, *PRETEND], **pipes) as explaining:
        explaining.stdout.close()
        assert (errors := explaining.stderr.read()) == b"", errors


def main():
    MODELS.mkdir()
    shutil.copy(TINY, MODEL)
    # A copy, to keep bytecode out of the checkout. Wine 8 lacks what the default copier calls.
    shutil.copytree(CHECKOUT / "llamafit", HOME / "lib/llamafit", copy_function=shutil.copyfile)
    ScriptMaker(None, str(HOME)).make("llamafit = llamafit.cli:main")  # as pip writes it
    os.environ.update(PYTHONPATH=str(HOME / "lib"), HF_HOME=str(HOME), HF_HUB_OFFLINE="1")
    os.environ.update(XDG_STATE_HOME=str(HOME / "state"), XDG_CACHE_HOME=str(HOME / "cache"))
    chosen = [c for c in CHECKS if any(word in c.__name__ for word in sys.argv[3:] or [""])]
    failed = 0
    for behaviour in chosen:
        try:
            behaviour()
            print("pass", behaviour.__name__, flush=True)
        except (AssertionError, OSError, subprocess.SubprocessError) as error:
            failed += 1
            print("FAIL", behaviour.__name__, ascii(str(error))[:400], flush=True)
    shutil.rmtree(HOME, ignore_errors=True)
    print(f"{len(chosen) - failed} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
