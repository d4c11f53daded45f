"""Keeps keys out of what llamafit prints, also where their flag was mistyped or misquoted."""

import re
from collections.abc import Sequence

from llamafit.llamacpp.settings import SECRETS
from llamafit.text import SECRET, nearest, without_credentials

_SECRET_FLAGS = [flag for setting in SECRETS for flag in setting.flags]
_SECRET_ENDING = re.compile(r"(?:keys?|token|secret|passw(?:or)?d|code|auth|bearer)$")
# A flag with more after it in the same word: '--api-key K', or "4096 --api-key=K".
_INSIDE_A_WORD = re.compile(r"(?<!\S)([-–—]{1,2}[A-Za-z][\w-]*)([\s=:]+)(?=\S)")


def takes_secret(flag: str) -> bool:
    name = flag.lower()
    if name in _SECRET_FLAGS or _SECRET_ENDING.search(name):
        return True
    could_be_a_slip = name.lstrip("-").startswith(("ap", "hf", "connect")) and len(name) > 6
    if not could_be_a_slip or name.endswith(("-file", "-prefix", "-repo", "-draft", "connect")):
        return False
    return nearest(name, _SECRET_FLAGS) is not None


def masked(text: str) -> str:
    """One word of a line, as it may be shown. All that follows a secret's flag is dropped."""
    for match in _INSIDE_A_WORD.finditer(text):
        if takes_secret(match[1]):
            return without_credentials(text[: match.end()]) + SECRET
    return without_credentials(text)


def masked_words(words: Sequence[str]) -> list[str]:
    """A flag and its values, as they may be shown."""
    if len(words) > 1 and takes_secret(words[0]):
        return [words[0], SECRET]
    return [masked(word) for word in words]


def without_typed_keys(message: str, words: Sequence[str]) -> str:
    """For a message that may quote any word of the line, such as a path with a key after it."""
    for word in words:
        for match in _INSIDE_A_WORD.finditer(word):
            if takes_secret(match[1]):
                message = message.replace(word[match.start() :], match[0] + SECRET)
    return message
