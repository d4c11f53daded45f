import os
import shlex
import shutil
import subprocess
import sys

import psutil
import pytest

from llamafit import storage
from tests import support
from tests.support import LLAMAFIT, zoo

pytestmark = pytest.mark.usefixtures("debian")
TINY = [zoo("tiny-dense"), "-c", "1k", "--server", support.LAB / "debian/bin/llama-server"]
SERVE = [*LLAMAFIT, "serve", *TINY]


def test_the_pid_signals_and_status_are_the_servers(tmp_path):
    with support.serving(SERVE, tmp_path) as served:
        assert served.answers()
        process = psutil.Process(served.process.pid)
        assert process.name() == "llama-server" and not process.children()
        assert f"PID {process.pid}" in support.run("status").stdout
        process.terminate()
        assert served.process.wait() == 0
    assert support.run("status").stdout.startswith("Tiny Dense (Q4_K_M), no longer running")


def test_a_key_reaches_the_server_and_nothing_else(cli, tmp_path):
    flags = ["--api-key", "s3cret", "--hf-token=s3cret"]
    with support.serving([*SERVE, *flags], tmp_path) as served:
        assert served.answers("s3cret")
        with pytest.raises(OSError, match="401"):
            served.answers("wrong")
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"s3cret" in p.read_bytes()]
    for more in ([], ["--json"], ["--ram", "100M"], ["--ram", "100M", "--json"], ["stray"]):
        assert "s3cret" not in str(cli("explain", *TINY, *flags, *more))
    assert "--api-key\ns3cret\n" in cli("flags", *TINY, *flags).out


@pytest.mark.parametrize(
    "environment",
    [
        ["-u", "XDG_CACHE_HOME", "-u", "XDG_STATE_HOME", "HOME=nowhere"],
        ["XDG_CACHE_HOME=/proc/none", "XDG_STATE_HOME=/dev/null"],
        ["sh", "-c", 'exec "$@" 2>/dev/full', "-"],
        ["sh", "-c", 'exec "$@" >&- 2>&-', "-"],
    ],
    ids=["no home", "unwritable folders", "full stderr", "closed output"],
)
def test_a_poor_environment_never_stops_a_launch(tmp_path, environment):
    with support.serving(["env", *environment, *SERVE], tmp_path, cwd=tmp_path) as served:
        assert served.answers()
        assert "socket" not in os.readlink(f"/proc/{served.process.pid}/fd/2")


def test_a_full_disk_leaves_no_scraps(tmp_path):
    full = ["bash", "-c", 'trap "" XFSZ; ulimit -f 0; exec "$@"', "-"]
    shutil.rmtree(tmp_path / "cache")
    assert support.run("flags", *TINY, before=full).returncode == 0
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_dry_run_prints_a_command_that_works(tmp_path):
    result = support.run("serve", *TINY, "--dry-run")
    assert "Peak / available" in result.stderr and "\x1b" not in result.stderr
    assert not list(storage.folder("state").glob("*.json"))
    with support.serving(["bash", "-c", f'{result.stdout.strip()} "$@"', "-"], tmp_path) as served:
        assert served.answers()


def test_quiet_json_and_force(cli):
    assert cli("serve", *TINY, "--dry-run", "--quiet").err == ""
    refused = cli("serve", *TINY, "--ram", "100M", "--json")
    assert (refused.status, refused.json["fits"]) == (3, False) and "short by" in refused.err
    forced = cli("serve", *TINY, "--ram", "100M", "--force", "--dry-run")
    assert forced.status == 0 and "--force" in forced.err and " -m " in forced.out
    assert cli("flags", *TINY, "--ram", "100M")[:2] == (3, "")


def test_what_cannot_be_planned_passes_through_with_force(cli):
    router = "serve", "--server", support.server("debian"), "--models-dir", "here"
    assert cli(*router).is_error(2, "--models-dir", "here")
    assert cli(*router, "--force", "--dry-run").out == f"{router[2]} --models-dir here\n"


def test_a_question_for_the_server_is_passed_on():
    assert "Available devices" in support.run("serve", *TINY[3:], "--list-devices").stdout


def test_a_closed_pipe():
    read_end, write_end = os.pipe()
    os.close(read_end)
    for command in ("explain", "flags"):
        result = support.run(command, *TINY, stdout=write_end)
        assert (result.returncode, result.stderr) == (141, "")
    os.close(write_end)


def test_an_ascii_terminal(tmp_path):
    (path := tmp_path / "modèle.gguf").symlink_to(zoo("tiny-moe"))
    for setting in ("LC_ALL=C", "PYTHONIOENCODING=ascii"):
        result = support.run("explain", path, "--gpu", "8G", before=["env", setting])
        assert result.returncode == 0 and result.stdout.isascii() and "###" in result.stdout


def test_the_quick_gauntlet_cases():
    gauntlet = support.ROOT / "tests/lab/gauntlet.py"
    cases = ["tight", "no-flash", "two-cards", "draft", "too-big"]
    argv = [sys.executable, gauntlet, "--llamafit", shlex.join(LLAMAFIT), "--only", "llamafit"]
    result = subprocess.run([*argv, *cases], capture_output=True, text=True)
    assert "5 of 5 cases hold" in result.stdout, result.stdout
