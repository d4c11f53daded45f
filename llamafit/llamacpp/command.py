"""The command that starts llama-server: the user's arguments in their order, then ours."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from llamafit.llamacpp import flags
from llamafit.llamacpp.arguments import Argument
from llamafit.llamacpp.capabilities import Capabilities
from llamafit.llamacpp.secrets import masked, masked_words
from llamafit.shell import ShellCommand, without_variables
from llamafit.text import SECRET

# A file that llamafit has found takes the place of these ways to name it.
_NAMED_BY = {
    "model": flags.MODEL_SOURCES,
    "projector": {"projector.path", "projector.url"},
    "draft": {"draft.path", "draft.repo"},
}
_REMOTE = {"model.repo", "draft.repo", "model.url", "projector.url"}


@dataclass(frozen=True)
class Command:
    program: tuple[str, ...]  # `llama-server`, or `llama serve`
    passed: tuple[Argument, ...]
    chosen: tuple[Argument, ...]
    unset: tuple[str, ...]  # variables that the server would misread, or that the line replaces

    def argv(self, secrets: bool = False) -> list[str]:
        return [*self.program, *words_of(self.passed + self.chosen, secrets)]

    def for_shell(self, secrets: bool = False) -> ShellCommand:
        return without_variables(self.unset, self.argv(secrets))

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in inherited.items() if name not in self.unset}


def words_of(arguments: Iterable[Argument], secrets: bool = False) -> Iterator[str]:
    for argument in arguments:
        if secrets:
            yield from argument.words
        elif argument.key in flags.SECRETS:
            yield from (argument.words[0], SECRET)
        else:
            yield from masked_words(argument.words)


def argument_for(*words: str) -> Argument:
    return Argument(words, flags.BY_NAME.get(words[0]))


def build_command(
    program: Sequence[str],
    build: Capabilities,
    given: Sequence[Argument],
    chosen: Sequence[Argument] = (),
    paths: Mapping[str, str] | None = None,
) -> Command:
    """`paths` has the local file of the model, the projector and the draft, where there is one."""
    paths = paths or {}
    replaced = {key for role in paths for key in _NAMED_BY[role]}
    keys = {argument.key for argument in given}
    if paths and not (keys - replaced) & _REMOTE:
        replaced.add("hub.token")  # nothing is left to download, and `ps` shows the line
    # What is left of these is `auto` or the like: a real pin is never among our choices.
    replaced |= {a.key for a in chosen if a.key} - flags.ACCUMULATING

    passed = [argument_for(flags.USUAL_NAMES[f"{role}.path"], path) for role, path in paths.items()]
    repos = [a.words[1] for a in given if a.key == "model.repo"]
    if repos and "model" in paths and "alias" not in keys:
        passed.append(argument_for("--alias", repos[-1]))  # the name that -hf would have given
    unset = []
    for index, argument in enumerate(given):
        if argument.variable and (argument.rewritten or argument.key in replaced):
            unset.append(argument.variable)
        if argument.key not in replaced and _goes_on_line(argument, given[index + 1 :], build):
            passed.append(argument)
    return Command(tuple(program), tuple(passed), tuple(chosen), tuple(unset))


def _goes_on_line(argument: Argument, later: Sequence[Argument], build: Capabilities) -> bool:
    if argument.origin == "line":
        return True
    if argument.origin == "variable" and not argument.rewritten:
        return False
    if argument.key in flags.SECRETS | {"exposure"}:
        return False  # a config file must not open a port that this build would have left shut
    if argument.key in flags.ACCUMULATING:
        # A build that reads the config file itself would count it twice.
        return not (argument.origin == "config" and build.reads_config_file)
    return all(other.key != argument.key for other in later)


def unknown_flags(given: Iterable[Argument], build: Capabilities) -> Iterator[str]:
    for argument in given:
        if argument.origin == "line" and not all(map(build.has, argument.words[:1])):
            yield f"This llama-server does not list {masked(argument.words[0])}, and may refuse it."
