"""The public Python interface: `llamafit.plan` and what it returns."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypedDict, Unpack

from llamafit.advice.advise import advise
from llamafit.errors import InputError
from llamafit.launch.job import read_job
from llamafit.launch.learning import learn_and_load_profile
from llamafit.launch.steps import ModelLaunch, plan_launch
from llamafit.options import OPTIONS, Option, Options, from_variables, make_options
from llamafit.report.as_json import SCHEMA, plan_object


class PlanOptions(TypedDict, total=False):
    """The command line's options, with their values as they would be typed there."""

    server: str | os.PathLike[str] | None
    vram: str | Sequence[str] | None
    ram: str | None
    margin: str | None
    gpu: str | Sequence[str] | None
    unified: str | None
    system_ram: str | None
    ram_speed: str | None
    pcie: str | None
    machine: str | os.PathLike[str] | None
    discrete: str | Sequence[str] | None
    integrated: str | Sequence[str] | None
    alone: bool
    turn: str | None
    users: int | str | None
    gpu_only: bool
    no_probe: bool
    force: bool


class Plan:
    """How llama-server should be started, and what it will take."""

    def __init__(self, launch: ModelLaunch) -> None:
        self._launch = launch
        self._warnings = advise(launch, "explain").warnings

    @property
    def fits(self) -> bool:
        """True if the server's peak fits in memory."""
        return self._launch.plan.fits

    @property
    def starts(self) -> bool:
        """True if `serve` would start it. If not, `to_dict()` has `refusal` and `suggestions`."""
        return not self._launch.plan.is_refused

    @property
    def argv(self) -> list[str]:
        """The command, the program first. It is there to be run, so its secrets are real."""
        return self._launch.command.argv(secrets=True)

    @property
    def unset(self) -> list[str]:
        """The variables to take out of the environment before running `argv`."""
        return list(self._launch.command.unset)

    @property
    def context(self) -> int:
        """In tokens, for all slots together."""
        return self._launch.plan.candidate.context

    @property
    def conversation_context(self) -> int:
        """The tokens that one request can have, with its reply."""
        return self._launch.plan.conversation_tokens

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings)

    def to_dict(self) -> dict[str, Any]:
        """What `llamafit explain --json` prints. Secrets are masked."""
        return copy.deepcopy(self._fields)

    @cached_property
    def _fields(self) -> dict[str, Any]:
        advice = advise(self._launch, "explain", alternatives=True, comparisons=True)
        return {"schema": SCHEMA, **plan_object(advice)}

    def __repr__(self) -> str:
        return f"<llamafit.Plan fits={self.fits} context={self.context}>"


def plan(
    model: str | os.PathLike[str] | None,
    args: Sequence[str | int | os.PathLike[str]] = (),
    **options: Unpack[PlanOptions],
) -> Plan:
    """Plan a server as `llamafit explain` does. It prints, downloads and starts nothing.

    `model` is a GGUF file, a folder that holds one, or a URL; None if `args` names it, as with
    `-hf`. `args` are llama-server's flags, one word each. Environment variables count as they do
    on the command line.

    A plan that does not fit is returned, with `fits` False. Bad input raises `InputError`, and a
    broken llama-server `ServerError`; both are a `LlamafitError`.
    """
    if isinstance(args, str | bytes | Mapping) or not isinstance(args, Iterable):
        raise InputError('args takes a list of words, such as ["-c", "32k"]')
    words = [_word(word, "each of args") for word in args]
    if model is not None:
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"model takes a path, not {type(model).__name__}")
        path = os.fsdecode(model)
        words.insert(0, os.path.join(".", path) if path.startswith("-") else path)
    if any("\0" in word for word in words):
        raise InputError("a command line cannot hold a NUL character. Take it out.")
    environment = dict(os.environ)
    given = _read_options(dict(options), environment)
    job = read_job(words, given, environment, learn_and_load_profile(given))
    job = replace(job, may_hide_cards=False)
    return Plan(plan_launch(job))


def _word(value: object, name: str) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if value is None or isinstance(value, bytes | Mapping | list | tuple | set):
        raise InputError(f"{name} takes text or a number, not {type(value).__name__}")
    return str(value)


def _read_options(keywords: dict[str, Any], environment: dict[str, str]) -> Options:
    if unknown := sorted(keywords.keys() - PlanOptions.__annotations__.keys()):
        raise InputError(f"plan() got an unexpected keyword argument '{unknown[0]}'")
    given: dict[Option, list[str]] = {}
    typed: list[tuple[str, ...]] = []
    for option in OPTIONS:
        if texts := _texts(option, keywords.get(option.field)):
            given[option] = texts
            if option.metavar:
                typed += [(option.name, text) for text in texts]
            elif keywords[option.field]:
                typed.append((option.name,))
    accepted = (option for option in OPTIONS if option.field in PlanOptions.__annotations__)
    return make_options(given, from_variables(accepted, given, environment), typed)


def _texts(option: Option, value: object) -> list[str]:
    if value is None:
        return []
    if not isinstance(value, list | tuple):
        return [_word(value, option.field)]
    texts = [_word(item, option.field) for item in value]
    return texts if option.repeats or not texts else [",".join(texts)]
