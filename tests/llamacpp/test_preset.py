import shlex

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from llamafit.errors import InputError
from llamafit.llamacpp import presets
from llamafit.multi import llama_swap
from tests import support

FEW = settings(max_examples=settings().max_examples // 3)


def test_a_preset_is_read_as_the_router_reads_it():
    text = (
        "version = 1\r\n; a comment\n  # another\n"
        "[a]\nc = 1\n"
        '[ b;c ] ; the name keeps its last space\nc=2 ; ends here\nc = 3#4\nt = "x"\nempty =\n'
        "[a]\nngl = 5"
    )
    assert support.parsed_preset(text) == {
        "a": {"ngl": "5"},
        "b;c ": {"c": "3", "t": '"x"', "empty": ""},
    }


@pytest.mark.parametrize("line", ["  c = 1", "api-key hunter2", "--api-key = hunter2", "[]", "[a"])
def test_a_bad_line_is_named_by_its_number_and_not_quoted(line):
    with pytest.raises(InputError, match=r"line 2 of .*p\.ini") as error:
        support.parsed_preset(f"[a]\n{line}\n")
    assert "hunter2" not in str(error.value)


@FEW
@given(st.lists(st.text(max_size=6) | st.text("a:]*-\n ", max_size=4), max_size=4), st.text())
def test_what_is_written_is_read_back(names, value):
    sections = {}
    for name in names:
        sections[presets.section_name(name, sections)] = {
            "k": value if presets.can_hold(value) else ""
        }
    assert support.parsed_preset(presets.render_preset(sections, names)) == sections
    assert len(set(map(presets.shorten_tag, sections)) - {"*"}) == len(names)


@support.not_on_windows("llama-swap splits a command by other rules")
@FEW
@given(st.lists(st.text(max_size=8) | st.text("${}\"'#: &\\", max_size=5), min_size=2, max_size=3))
def test_names_stay_text_in_llama_swaps_yaml_and_commands(names):
    commands = {}
    for name in names:
        word = name if llama_swap.can_hold(name) else "other"
        commands[llama_swap.model_id(name, commands)] = llama_swap.ModelCommand(
            [["llama-server"], ["-m", word]], {"GGML_X": word}
        )
    text = llama_swap.render_config(commands, [list(commands)], names)
    assert "${" not in text.replace("--port ${PORT}", "").replace(":${PORT}", "")
    config = yaml.safe_load(text)
    matrix = config["matrix"]
    assert [matrix["vars"][short] for short in matrix["sets"]["set1"].split(" & ")] == [*commands]
    for name, ((_, words), _) in commands.items():
        assert config["models"][name]["env"] == [f"GGML_X={words[1]}"]
        assert shlex.split(config["models"][name]["cmd"])[:3] == ["llama-server", *words]
