"""A preset that the user wrote: llama.cpp's format, with some of llamafit's options as keys.

A model gets the command line first, then its own section, then [*], and last the variables.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from llamafit.errors import InputError
from llamafit.launch import names
from llamafit.llamacpp import router, values
from llamafit.llamacpp.arguments import Argument
from llamafit.llamacpp.build import Server
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.presets import ALL_MODELS, Preset, Section, can_hold, read_preset
from llamafit.llamacpp.router import ListedModel, Words
from llamafit.llamacpp.settings import BY_FLAG, MODEL_SOURCES, AnySetting, Settings
from llamafit.model import hub_files
from llamafit.options import OPTIONS, Options
from llamafit.text import nearest

_OPTION_BY_KEY = {option.name.removeprefix("--"): option for option in OPTIONS}
_OPTION_KEYS = ("users", "turn", "vram", "ram", "margin", "gpu-only", "no-probe")
_FILE_SETTINGS = (Settings.model, Settings.mmproj, Settings.model_draft, Settings.lora)
_SLOT_SETTINGS = (Settings.parallel, Settings.kv_unified, Settings.kv_unified_per_slot)
# Where a value comes from. Of two that clash, the higher wins.
_FROM_ALL, _FROM_SECTION, _FROM_LINE = range(3)


class UserPreset:
    def __init__(
        self,
        path: str | None,
        build: Capabilities,
        server: Server | None,
        environment: Mapping[str, str],
    ) -> None:
        """With no path, it is the empty preset of a router that has only a folder."""
        self.build, self.server, self.environment = build, server, environment
        self.file = read_preset(path) if path else Preset("", {}, {}, {}, {})
        self._with_options: dict[str, Section] = {}
        for name, section in self.file.sections.items():
            own = self._with_options[name] = {}
            for written, value in section.items():
                key = self._corrected_key(written)
                own[key] = self._corrected_value(key, value.strip())
                self.file.line_numbers[name, key] = self.file.line_numbers[name, written]
        # Only llama-server's keys, each with a value that the server reads as it was meant.
        self.sections = {
            name: {key: value for key, value in section.items() if key not in _OPTION_KEYS}
            for name, section in self._with_options.items()
        }

    def _corrected_key(self, key: str) -> str:
        if router.flag_of(key, self.build):
            return key
        is_known = key.lower() in _OPTION_KEYS or router.flag_of(key.lower(), self.build)
        return key.lower() if is_known else key

    def _corrected_value(self, key: str, value: str) -> str:
        """Undo what people type out of a shell's habit, or their language's."""
        if re.fullmatch(r"\"[^\"]+\"|'[^']+'", value) and can_hold(value[1:-1]):
            value = value[1:-1]
        flag = router.flag_of(key, self.build) or ""
        row = BY_FLAG.get(flag)
        if (row and row.read is None) or self.build.arities.get(flag) == 0:
            with contextlib.suppress(ValueError):  # the server takes `no` and `False` for true
                return "true" if values.truth(value) else "false"
            return value
        if flag and not row and re.fullmatch(r"-?[0-9]{1,2},[0-9]{1,3}", value):
            return value.replace(",", ".")
        is_path = row in _FILE_SETTINGS or key.endswith(("-file", "-path"))
        if is_path and value and not os.path.lexists(value):
            beside = os.path.join(os.path.dirname(self.file.path), os.path.expanduser(value))
            return beside if value.startswith("~") or os.path.lexists(beside) else value
        return value

    def require_valid(self, *sections: str) -> None:
        """Raise InputError for the first line that cannot be read, in these sections or in any."""
        for section, fault in self.file.faults.items():
            if not sections or section in sections:
                raise InputError(fault)

    def flags_and_options(
        self, model: ListedModel, line: Sequence[Argument], options: Options
    ) -> tuple[list[Words], Options]:
        """Return the model's flags that llamafit knows, and its options, under this line."""
        typed = {group[0] for group in options.typed}
        for key, text in _merged(self._with_options, model.section).items():
            option = _OPTION_BY_KEY.get(key)
            if option and key in _OPTION_KEYS and option.name not in typed:
                value = option.read([text], self.file.describe(model.section, key))
                words = (option.name, text) if option.metavar else (option.name,)
                options = replace(options, **{option.field: value})
                options = replace(options, typed=(*options.typed, words)) if value else options
        on_line = {argument.row for argument in line}
        settings = {row: words for row, words in model.settings.items() if row not in on_line}
        if any(a.setting is Settings.mmproj_auto and not a.value for a in line):
            settings.pop(Settings.mmproj, None)
        if options.users:
            options = self._settle_users(model, settings, on_line, options, "--users" in typed)
        flags = [words for words in settings.values() if words]
        if model.section and not any(BY_FLAG[words[0]] in MODEL_SOURCES for words in flags):
            flags.insert(0, self._model_by_name(model.section))
        return flags, options

    def _settle_users(
        self,
        model: ListedModel,
        settings: dict[AnySetting, Words],
        on_line: set[AnySetting | None],
        options: Options,
        is_typed: bool,
    ) -> Options:
        """`users` sets the slots and the context, so it or a flag for those has to give way."""
        own = self._with_options.get(model.section, {})
        own_rows = {row for row, _ in router.known_settings(own, self.build)}
        if is_typed:
            rank = _FROM_LINE
        elif "users" in _merged(self._with_options, model.section):
            rank = _FROM_SECTION if "users" in own else _FROM_ALL
        else:
            return options
        users = options.users
        for row in (*_SLOT_SETTINGS, Settings.ctx_size):
            if not users or (row is Settings.ctx_size and not users.context):
                break
            if row in on_line:
                row_rank = _FROM_LINE
            elif settings.get(row):
                row_rank = _FROM_SECTION if row in own_rows else _FROM_ALL
            else:
                continue
            if row_rank < rank:
                del settings[row]
            elif row_rank > rank:
                users = users._replace(context=None) if row is Settings.ctx_size else None
            elif rank != _FROM_LINE:
                raise InputError(
                    f"{self.file.describe(model.section, 'users')} gives each conversation a slot "
                    f"and a context, and `{settings[row][0].lstrip('-')}` says otherwise. "
                    "Leave one of them out."
                )
        if users == options.users:
            return options
        typed = [group for group in options.typed if group[0] != "--users"]
        typed += [("--users", str(users.conversations))] if users else []
        return replace(options, users=users, typed=tuple(typed))

    def _model_by_name(self, section: str) -> Words:
        """A section with no model has the settings for the model of its own name."""
        if names.find(section, self.environment):
            return "--model", section
        if hub_files.is_repository_name(section.partition(":")[0]):
            return "--hf-repo", section
        raise InputError(
            f"{self.file.describe(section, '')} names no model. Give it `model` or `hf-repo`."
        )

    def other_flags(self, section: str) -> Iterator[Words]:
        """Yield the section's keys that llamafit only passes on, as flags for one server."""
        for key, value in router.other_settings(self.keys_of(section)).items():
            if key in router.PRESET_ONLY_KEYS:
                continue
            if not (flag := router.flag_of(key, self.build)):
                raise self.unknown_key_error(section, key)
            if self.build.arities[flag] > 0:
                yield flag, *(value.split() if self.build.arities[flag] > 1 else [value])
            elif value != "false":
                yield (flag,)
            elif opposite := self._opposite(flag):
                yield (opposite,)

    def _opposite(self, switch: str) -> str | None:
        name = switch.lstrip("-")
        opposite = f"--{name[3:]}" if name.startswith("no-") else f"--no-{name}"
        return opposite if self.build.has(opposite) else None

    def unknown_key_error(self, section: str, key: str) -> InputError:
        label = self.file.describe(section, key)
        if key in _OPTION_BY_KEY:
            return InputError(
                f"{label} is only for the command line. Of llamafit's options, a section takes "
                f"{', '.join(_OPTION_KEYS)}."
            )
        known = [*self.build.arities, *(f"--{option}" for option in _OPTION_KEYS)]
        meant = nearest(f"--{key.replace('_', '-')}", known)
        hint = f" Did you mean {meant.lstrip('-')}?" if meant else " See its --help."
        return InputError(f"this llama-server has no setting {label}.{hint}")

    def keys_of(self, section: str) -> Section:
        """Return the server's keys of [*] and of the section."""
        return _merged(self.sections, section)


def _merged(sections: Mapping[str, Section], section: str) -> Section:
    own = sections.get(section, {})
    return {k: v for k, v in sections.get(ALL_MODELS, {}).items() if k not in own} | own
