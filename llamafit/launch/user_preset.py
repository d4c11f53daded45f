"""A preset that the user wrote: llama.cpp's format, with some of llamafit's options as keys.

A model gets the command line first, then its own section, then [*], and last the variables.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import IntEnum

from llamafit.errors import InputError
from llamafit.launch import names
from llamafit.llamacpp import router, values
from llamafit.llamacpp.arguments import Argument
from llamafit.llamacpp.build import Server
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.presets import ALL_MODELS, UNNAMED, Preset, Section, can_hold, read_preset
from llamafit.llamacpp.router import ListedModel, Words
from llamafit.llamacpp.settings import BY_FLAG, MODEL_SOURCES, AnySetting, Settings
from llamafit.model import hub_files
from llamafit.options import OPTIONS, Options
from llamafit.text import nearest
from llamafit.turn import Users

_OPTION_BY_KEY = {option.name.removeprefix("--"): option for option in OPTIONS}
_OPTION_KEYS = ("users", "turn", "vram", "ram", "margin", "gpu-only", "no-probe")
_FILE_SETTINGS = (Settings.model, Settings.mmproj, Settings.model_draft, Settings.lora)
_SLOT_SETTINGS = (Settings.parallel, Settings.kv_unified, Settings.kv_unified_per_slot)
_SAMPLING_FLAG = re.compile(
    r"--(temp|temperature|typical|top-n-?sigma|.*-(p|penalty)|(dynatemp|dry|xtc|mirostat)-[a-z]+)"
)
_OLLAMA_PARAMETERS = {"num_ctx": "ctx-size", "num_predict": "n-predict", "num_gpu": "ngl"}


class _Origin(IntEnum):
    """Where a value comes from. Of two that clash, the higher wins."""

    ALL = 0
    SECTION = 1
    LINE = 2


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
        # The server's keys, with values that it reads as they were meant, and llamafit's options.
        self.sections: dict[str, Section] = {name: {} for name in self.file.sections}
        self.options: dict[str, Section] = {name: {} for name in self.file.sections}
        for name, section in self.file.sections.items():
            for written, value in section.items():
                key = self._corrected_key(written)
                self.file.line_numbers[name, key] = self.file.line_numbers[name, written]
                if key in _OPTION_KEYS:
                    self.options[name][key] = _unquoted(value.strip())
                else:
                    self.sections[name][key] = self._corrected_value(key, value.strip())

    @property
    def has_options(self) -> bool:
        """True if llama-server could not read the file itself."""
        return any(self.options.values())

    def _corrected_key(self, key: str) -> str:
        if router.flag_of(key, self.build):
            return key
        is_known = key.lower() in _OPTION_KEYS or router.flag_of(key.lower(), self.build)
        return key.lower() if is_known else key

    def _corrected_value(self, key: str, value: str) -> str:
        """Undo what people type out of a shell's habit, or their language's."""
        flag, unquoted = router.flag_of(key, self.build) or "", _unquoted(value)
        row = BY_FLAG.get(flag)
        if (row and row.read is None) or self.build.arities.get(flag) == 0:
            with contextlib.suppress(ValueError):  # the server takes `no` and `False` for true
                return "true" if values.truth(unquoted) else "false"
            return value
        if _SAMPLING_FLAG.fullmatch(flag) and re.fullmatch(r"-?\d+,\d+", unquoted):
            return unquoted.replace(",", ".")  # the server would read 0,7 as 0
        is_path = row in _FILE_SETTINGS or key.endswith(("-file", "-path"))
        if row or is_path or re.fullmatch(r"-?[\d.]+", unquoted):  # in a text, quotes may be meant
            value = unquoted
        if is_path and value and not os.path.lexists(value):
            beside = os.path.join(os.path.dirname(self.file.path), os.path.expanduser(value))
            return beside if value.startswith("~") or os.path.lexists(beside) else value
        return value

    def require_valid(self, *sections: str) -> None:
        """Raise InputError for the first line that cannot be read, in these sections or in any."""
        for section, fault in self.file.faults.items():
            if not sections or section in sections:
                raise InputError(fault)

    def require_headers(self, section: str = UNNAMED) -> None:
        """Raise InputError for keys above the first header, which apply to no other model."""
        keys = self.file.sections.get(UNNAMED, {}) if section == UNNAMED else {}
        if keys and (UNNAMED, "") not in self.file.line_numbers and not router.names_model(keys):
            raise InputError(
                f"{self.file.describe(UNNAMED, next(iter(keys)))} is in no section. "
                "To have it for every model, put a line with [*] above it."
            )

    def flags_and_options(
        self, model: ListedModel, line: Sequence[Argument], options: Options
    ) -> tuple[list[Words], Options]:
        """Return the model's flags that llamafit knows, and its options, under this line."""
        typed = {group[0] for group in options.typed}
        for key, text in _merged(self.options, model.section).items():
            option = _OPTION_BY_KEY[key]
            if option.name not in typed:
                value = option.read([text], self.file.describe(model.section, key))
                options = options.with_typed(option, value, text)
        on_line = {argument.row for argument in line}
        settings = {row: words for row, words in model.settings.items() if row not in on_line}
        if any(a.setting is Settings.mmproj_auto and not a.value for a in line):
            settings.pop(Settings.mmproj, None)
        if options.users and (
            "--users" in typed or "users" in _merged(self.options, model.section)
        ):
            users, overruled = self._settle_users(model, settings, on_line, options.users, typed)
            settings = {row: words for row, words in settings.items() if row not in overruled}
            if users != options.users:
                text = str(options.users.conversations)
                options = options.with_typed(_OPTION_BY_KEY["users"], users, text)
        flags = [words for words in settings.values() if words]
        if model.section and not any(BY_FLAG[words[0]] in MODEL_SOURCES for words in flags):
            flags.insert(0, self._model_by_name(model.section))
        return flags, options

    def _settle_users(
        self,
        model: ListedModel,
        settings: Mapping[AnySetting, Words],
        on_line: Collection[AnySetting | None],
        users: Users,
        typed: Collection[str],
    ) -> tuple[Users | None, list[AnySetting]]:
        """Return what remains of `users`, and the preset's settings that it overrules.

        It sets the slots and the context, so it clashes with the flags for those. With
        `users = 2:16k` in a section, the line's -c leaves only the 2, and a `c` in [*] is dropped.
        """
        own = self.sections.get(model.section, {})
        origins = dict.fromkeys((row for row in settings if settings[row]), _Origin.ALL)
        origins |= {row: _Origin.SECTION for row, w in router.known_settings(own, self.build) if w}
        origins |= {row: _Origin.LINE for row in on_line if row}
        users_origin = _Origin.ALL
        if "--users" in typed:
            users_origin = _Origin.LINE
        elif "users" in self.options.get(model.section, {}):
            users_origin = _Origin.SECTION

        rows = [*_SLOT_SETTINGS, Settings.ctx_size] if users.context else _SLOT_SETTINGS
        clashing = [row for row in rows if row in origins]
        stronger = [row for row in clashing if origins[row] > users_origin]
        if stronger and stronger != [Settings.ctx_size]:
            return None, []
        for row in clashing:
            if origins[row] == users_origin != _Origin.LINE:
                raise InputError(
                    f"{self.file.describe(model.section, 'users')} gives each conversation a slot "
                    f"and a context, and `{settings[row][0].lstrip('-')}` says otherwise. "
                    "Leave one of them out."
                )
        weaker = [row for row in clashing if origins[row] < users_origin]
        return Users(users.conversations) if stronger else users, weaker

    def _model_by_name(self, section: str) -> Words:
        """A section with no model has the settings for the model of its own name."""
        self.require_headers(section)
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
        meant = _OLLAMA_PARAMETERS.get(key) or nearest(f"--{key.replace('_', '-')}", known)
        hint = f" Did you mean {meant.lstrip('-')}?" if meant else " See its --help."
        return InputError(f"this llama-server has no setting {label}.{hint}")

    def keys_of(self, section: str) -> Section:
        """Return the server's keys of [*] and of the section."""
        return _merged(self.sections, section)


def _unquoted(value: str) -> str:
    is_quoted = re.fullmatch(r"\"[^\"]+\"|'[^']+'", value) and can_hold(value[1:-1])
    return value[1:-1] if is_quoted else value


def _merged(sections: Mapping[str, Section], section: str) -> Section:
    own = sections.get(section, {})
    return {k: v for k, v in sections.get(ALL_MODELS, {}).items() if k not in own} | own
