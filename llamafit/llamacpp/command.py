"""The command that starts llama-server: the user's arguments in order, then llamafit's."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from llamafit.llamacpp.arguments import Argument
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.secrets import masked_words
from llamafit.llamacpp.settings import (
    BY_FLAG,
    EXPOSING,
    MODEL_SOURCES,
    SECRETS,
    AnySetting,
    Changes,
    FilePaths,
    Settings,
)
from llamafit.shell import ShellCommand

# Once llamafit has found a file, its path replaces these ways of naming it.
_NAMED_BY: dict[AnySetting, Collection[AnySetting]] = {
    Settings.model: MODEL_SOURCES,
    Settings.mmproj: {Settings.mmproj, Settings.mmproj_url},
    Settings.model_draft: {Settings.model_draft, Settings.hf_repo_draft},
}
_REMOTE = {Settings.hf_repo, Settings.hf_repo_draft, Settings.model_url, Settings.mmproj_url}


@dataclass(frozen=True)
class Command:
    program: tuple[str, ...]  # `llama-server`, or `llama serve`
    passed: tuple[Argument, ...]  # from the user
    chosen: tuple[Argument, ...]  # by llamafit
    unset: tuple[str, ...]  # variables that the server would misread, or that the line replaces
    variables: Mapping[str, str] = field(default_factory=dict)  # to set; none of them is secret
    hf_token: str | None = field(default=None, repr=False)  # to set as HF_TOKEN, and never to show

    def argv(self, secrets: bool = False) -> list[str]:
        return [*self.program, *words_of(self.passed + self.chosen, secrets)]

    def for_shell(self, secrets: bool = False) -> ShellCommand:
        return ShellCommand(self.argv(secrets), {**dict.fromkeys(self.unset), **self.variables})

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        kept = {name: value for name, value in inherited.items() if name not in self.unset}
        if self.hf_token:
            kept["HF_TOKEN"] = self.hf_token
        return {**kept, **self.variables}


def words_of(arguments: Iterable[Argument], secrets: bool = False) -> Iterator[str]:
    """The arguments' words, with secrets masked unless `secrets` is set."""
    for argument in arguments:
        if secrets:
            yield from argument.words
        else:
            yield from masked_words(argument.words)


def words_of_changes(changes: Changes) -> Iterator[tuple[str, ...]]:
    """The flag for each change, with its value. A setting that is removed has none."""
    for setting, value in changes.items():
        if value is None:
            continue
        if not setting.read:
            yield (setting.flags[0],)
        else:
            yield setting.flags[0], ",".join(value) if isinstance(value, tuple) else str(value)


def argument_for(*words: str) -> Argument:
    return Argument(words, BY_FLAG.get(words[0]))


def build_command(
    program: Sequence[str],
    build: Capabilities,
    given: Sequence[Argument],
    chosen: Sequence[Argument] = (),
    paths: FilePaths | None = None,
) -> Command:
    """Builds the command. `paths` has the local files of the model, projector and draft, if any."""
    paths = paths or {}
    replaced = {setting for file in paths for setting in _NAMED_BY[file]}
    given_settings = {argument.setting for argument in given}
    if paths and not (given_settings - replaced) & _REMOTE:
        replaced.add(Settings.hf_token)  # nothing is left to download, and `ps` would show it
    # llamafit never overrides a user setting, so this only drops values such as `auto`.
    replaced |= {a.setting for a in chosen if a.setting and not a.repeats}

    passed = [argument_for(setting.flags[0], path) for setting, path in paths.items()]
    repos = [a.words[1] for a in given if a.setting is Settings.hf_repo]
    if repos and Settings.model in paths and Settings.alias not in given_settings:
        passed.append(argument_for("--alias", repos[-1]))  # the name that -hf would have given
    unset = []
    for index, argument in enumerate(given):
        if argument.variable and (argument.rewritten or argument.setting in replaced):
            unset.append(argument.variable)
        if argument.setting not in replaced and _goes_on_line(argument, given[index + 1 :], build):
            passed.append(argument)
    return Command(tuple(program), tuple(passed), tuple(chosen), tuple(unset))


def _goes_on_line(argument: Argument, later: Sequence[Argument], build: Capabilities) -> bool:
    """Whether to put an argument on the command line, given its origin and the later arguments."""
    if argument.origin == "line":
        return True
    if argument.origin == "variable" and not argument.rewritten:
        return False
    if argument.setting in SECRETS | EXPOSING:
        return False  # a config file must not open a port that this build would leave closed
    if argument.repeats:
        # A build that reads the config file itself would count it twice.
        return not (argument.origin == "config" and build.reads_config_file)
    return all(other.setting != argument.setting for other in later)
