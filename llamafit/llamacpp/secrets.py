"""Masks API keys and tokens in llamafit's output, even if their flag was mistyped or misquoted."""

import re
from collections.abc import Sequence

from llamafit.llamacpp.settings import SECRETS
from llamafit.text import SECRET, nearest, without_credentials

_SECRET_FLAGS = [flag for setting in SECRETS for flag in setting.flags]
_SECRET_ENDING = re.compile(r"(?:keys?|token|secret|passw(?:or)?d|code|auth|bearer)$")
# A flag with more after it in the same word: '--api-key K', or "4096 --api-key=K".
_INSIDE_A_WORD = re.compile(r"(?<!\S)([-–—]{1,2}[A-Za-z][\w-]*)([\s=:]+)(?=\S)")


def takes_secret(flag: str) -> bool:
    """Whether this flag, or the flag that it may be a typo of, takes a secret."""
    name = flag.lower().replace("_", "-")
    if name in _SECRET_FLAGS or _SECRET_ENDING.search(name):
        return True
    may_be_typo = name.lstrip("-").startswith(("ap", "hf", "connect")) and len(name) > 6
    if not may_be_typo or name.endswith(("-file", "-prefix", "-repo", "-draft", "connect")):
        return False
    return nearest(name, _SECRET_FLAGS) is not None


def masked(text: str) -> str:
    """One command-line word, safe to print. Everything after a secret's flag is dropped."""
    for match in _INSIDE_A_WORD.finditer(text):
        if takes_secret(match[1]):
            return without_credentials(text[: match.end()]) + SECRET
    return without_credentials(text)


def masked_words(words: Sequence[str]) -> list[str]:
    """A flag and its values, safe to print."""
    if len(words) > 1 and takes_secret(words[0]):
        return [words[0], SECRET]
    return [masked(word) for word in words]


def without_typed_keys(message: str, words: Sequence[str]) -> str:
    """Masks the secrets of `words` in a message that may quote them, as in a path with a key."""
    for word in words:
        for match in _INSIDE_A_WORD.finditer(word):
            if takes_secret(match[1]):
                message = message.replace(word[match.start() :], match[0] + SECRET)
    return message
