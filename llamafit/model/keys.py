"""A header's numeric keys, checked as they are read."""

from collections.abc import Mapping
from typing import Any

from llamafit.core.errors import InputError
from llamafit.core.units import INT32_MAX


class Keys:
    """`keys("block_count")` is the value of `PREFIX.block_count`."""

    def __init__(self, file_name: str, metadata: Mapping[str, Any], prefix: str) -> None:
        self.file_name, self.metadata, self.prefix = file_name, metadata, prefix

    def raw(self, key: str) -> Any:
        return self.metadata.get(f"{self.prefix}.{key}")

    def __call__(self, key: str, default: int = 0) -> int:
        """A key with a value per block gives the largest."""
        value = self.raw(key)
        values = value if type(value) is tuple else () if value is None else (value,)
        return max((self._checked(key, item) for item in values), default=default)

    def per_block(self, key: str, count: int, default: list[int]) -> list[int]:
        value = self.raw(key)
        if type(value) is not tuple:
            return default if value is None else [self(key)] * count
        return [self._checked(key, item) for item in value[:count]] + default[len(value) :]

    def listed(self, key: str) -> list[int]:
        value = self.raw(key)
        return [self._checked(key, item) for item in value] if type(value) is tuple else []

    def required(self, key: str, most: int = INT32_MAX) -> int:
        if not 0 < self(key) <= most:
            raise self._error(key, f"between 1 and {most:,}")
        return self(key)

    def _checked(self, key: str, value: object) -> int:
        if not isinstance(value, int) or not 0 <= value < 1 << 32:
            raise self._error(key, "a count")
        return int(value)

    def _error(self, key: str, wanted: str) -> InputError:
        found = "missing" if self.raw(key) is None else f"not {wanted}"
        return InputError(
            f"{self.file_name} is damaged: {self.prefix}.{key} is {found}. "
            "Download it again, or set the key with --override-kv."
        )
