import subprocess
import sys

import platformdirs
import pytest
from platformdirs import macos, unix, windows

from llamafit import storage
from llamafit.shell import ShellCommand
from llamafit.units import GIB, MIB, parse_size, parse_sizes, parse_tokens


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        *((typed, 24 * GIB) for typed in ("24G", "24GB", "24 GiB", " 24g ", "24576MiB", "24,576M")),
        ("7.5g", 7680 * MIB),
        ("7,5G", 7680 * MIB),
        ("80%", 8 * GIB),
        ("0", 0),
    ],
)
def test_sizes(typed, size):
    assert parse_size(typed).of(10 * GIB) == size


@pytest.mark.parametrize("typed", ["", "24", "G", "-1G", "1e9G", "nan", "101%", "1,500G", "2 4G"])
def test_what_would_be_a_guess_is_no_size(typed):
    with pytest.raises(ValueError):
        parse_size(typed)


def test_a_comma_separates_after_a_unit_and_is_decimal_after_a_digit():
    assert [size.size_bytes for size in parse_sizes("7,5G,0G,8G")] == [7680 * MIB, 0, 8 * GIB]


@pytest.mark.parametrize("typed", ["32768", "32k", "32K", "32,768", "32_768"])
def test_tokens(typed):
    assert parse_tokens(typed) == 32768


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
@pytest.mark.parametrize("ascii_only", [False, True])
def test_a_shell_reads_back_the_same_words(ascii_only):
    words = ["a b", "it's", '"$(id)"', "[é]*", "new\nline", "\x1b[31m", "back\\slash", ""]
    line = ShellCommand(["printf", "%s\\0", *words]).line(ascii_only)
    assert line.isprintable() and (line.isascii() or not ascii_only)
    assert subprocess.check_output(["bash", "-c", line]).decode().split("\0")[:-1] == words


@pytest.mark.parametrize(
    ("system", "places", "expected"),
    [
        ("linux", unix.Unix, "/home/u/.local/state/llamafit"),
        ("darwin", macos.MacOS, "/home/u/Library/Application Support/llamafit"),
        ("win32", windows.Windows, "/local/llamafit/state"),
    ],
)
def test_the_state_folder_is_where_0_1_0_had_it(monkeypatch, system, places, expected):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", "/home/u")
    monkeypatch.setattr(windows, "get_win_folder", lambda _: "/local")
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platformdirs, "PlatformDirs", places)
    assert storage.folder("state").as_posix() == expected


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_the_launch_lock_is_the_one_that_0_1_0_takes():
    import fcntl

    with (
        storage.launch_lock(),
        (storage.folder("state") / "launch.lock").open("ab") as file,
        pytest.raises(BlockingIOError),
    ):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_damaged_cache_entry_is_forgotten():
    storage.write_cache("Host 100", "key")
    assert storage.read_cache("key") == "Host 100"
    (path,) = storage.folder("cache").iterdir()
    path.write_text(path.read_text().replace("100", "10"))
    assert storage.read_cache("key") is None
