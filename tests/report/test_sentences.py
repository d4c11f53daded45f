"""Sentences that are true only beside something else on the screen."""

from tests.support import zoo


def test_a_refusal_with_nothing_to_suggest_does_not_say_or(cli):
    shown = cli("explain", zoo("gpt-oss-120b"), "--unified", "M2:16G").out
    assert "These would fit" not in shown and "  Free some memory" in shown


def test_the_legend_has_no_star_when_the_grid_lacks_the_plan(cli):
    line = "explain", zoo("tiny-dense"), "--gpu", "3090", "--details"
    assert "* this plan" in cli(*line).out
    assert "* this plan" not in cli(*line, "-ctk", "q8_0", "-ctv", "q4_0").out


def test_no_command_is_cut_short_in_the_help(cli):
    commands = cli("--help").out.partition("Commands:")[2]
    assert "completion" in commands and "..." not in commands


def test_the_list_gives_the_context_of_one_conversation(cli):
    assert "4 × 2k" in cli("list", zoo("tiny-dense"), "--gpu", "3090", "--users", "4:2k").out


def test_the_grid_gives_the_context_of_one_conversation(cli):
    shown = cli("explain", zoo("tiny-dense"), "--gpu", "3090", "--users", "3:2k", "--details").out
    grid = shown.partition("Other contexts")[2]
    assert "3 × 2k  *" in grid and "3 × 4k" in grid
