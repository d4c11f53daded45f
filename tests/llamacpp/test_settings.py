"""Every row of the table of settings. A new row needs no change here."""

import typing
from collections import Counter

from llamafit.llamacpp.arguments import to_settings
from llamafit.llamacpp.settings import SECRETS, SETTINGS, Settings
from tests import stored_builds
from tests.support import arguments


def repeated(names):
    return [name for name, count in Counter(names).items() if count > 1]


def test_a_spelling_belongs_to_one_row():
    names = []
    for row in SETTINGS:
        flags = row.flags + row.off_flags
        assert all(flag.startswith("-") for flag in flags)
        # A config file names a flag without its dashes, so --fit and -fit are one name there.
        names += {*(flag.lstrip("-") for flag in flags), *row.variables}
    assert repeated(names) == []


def is_of_type(value, kind):
    if typing.get_origin(kind) is tuple:
        return isinstance(value, tuple)
    return any(is_of_type(value, each) for each in typing.get_args(kind)) or type(value) is kind


def test_a_default_is_of_its_rows_type():
    """The type checker cannot see a default of None where the type allows none."""
    types = {row: typing.get_args(row.__orig_class__)[0] for row in SETTINGS}
    assert [row for row, kind in types.items() if not is_of_type(row.default, kind)] == []


def test_only_a_switch_has_spellings_that_turn_it_off():
    assert [row for row in SETTINGS if row.off_flags and row.read] == []


def test_a_short_form_adds_to_a_row_that_repeats_and_replaces_any_other():
    settings = to_settings(arguments("-ot a=CPU --cpu-moe -lv 2 -v"))
    assert len(settings.override_tensor) == 2 and settings.verbosity > 4


def test_secrets_are_masked_in_the_repr():
    assert {Settings.api_key, Settings.hf_token} <= SECRETS
    shown = repr(Settings().changed({Settings.alias: "plain"} | dict.fromkeys(SECRETS, "hunter2")))
    assert "plain" in shown and "hunter2" not in shown
    assert all(row.name in shown for row in SECRETS)


def test_since_is_the_first_of_the_stored_builds_that_lists_the_flag():
    """A build between two of them may be named too, or one after them all."""
    builds = map(stored_builds.read, stored_builds.NAMES)
    listed = {build["number"]: build["arities"] for build in builds}

    def first_build(row):
        spellings = set(row.flags + row.off_flags)
        return min((n for n, flags in listed.items() if spellings & set(flags)), default=None)

    def first_expected(row):
        return min((n for n in listed if n >= (row.since or 0)), default=None)

    # A build of any age has --rpc only if it was compiled with it.
    rows = [row for row in SETTINGS if row.flags and row is not Settings.rpc]
    assert {row: first_build(row) for row in rows if first_build(row) != first_expected(row)} == {}
