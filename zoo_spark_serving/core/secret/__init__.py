"""``zs.Secret``, and how its value gets from the driver to the processes that run the model.

A pickle holds only the variable's name. The values travel with each task, apart from the model, so they are in
no file that ships a model and in nothing that a version is made from.
"""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
import hmac
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import ConfigError, MissingSecretError, hide
from .recognising import masked

_SALT = uuid.uuid4().bytes

_names: set[str] = set()
"""Of every Secret that this process has made. One may sit in an installed package, where no pickle shows it."""
_received: dict[str, str | None] = {}
"""The driver's values, in a process that works for a driver. None stands for a variable that is not set there."""
_noted: contextvars.ContextVar[tuple[set[str], ...]] = contextvars.ContextVar("_noted", default=())


class Secret:
    """An API key or a password, read from an environment variable of the driver.

    ``get()`` gives the value, on the workers too. The value is in no saved model, ``model_version``, repr or
    error message.

    Args:
        name: The name of the environment variable.
    """

    def __init__(self, name: str) -> None:
        if not is_variable_name(name):  # The message leaves it out, since it may be the value itself.
            raise ConfigError(
                'zs.Secret takes the name of an environment variable, as in zs.Secret("API_KEY"), and not its value'
            )
        self.name = name
        _names.add(name)

    def get(self) -> str:
        """The value. Raises ``ConfigError``, which fails the job and no row, if the variable is unset or empty."""
        if (value := _value_of(self.name)) is None:
            raise _missing(self.name)
        return value

    def __repr__(self) -> str:
        return f"Secret({self.name!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> Any:
        note_secrets([self.name])
        return Secret, (self.name,)


def is_variable_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z_]\w*", name)) and masked(name) == name


@contextlib.contextmanager
def secrets_pickled() -> Iterator[set[str]]:
    """Gives a set that gains the names of the Secrets pickled in the block, also in a pickle within a pickle."""
    names: set[str] = set()
    token = _noted.set((*_noted.get(), names))
    try:
        yield names
    finally:
        _noted.reset(token)


def note_secrets(names: Iterable[str]) -> None:
    """Tells ``secrets_pickled`` that what is being pickled needs these."""
    for name in names:
        _names.add(name)
        for noted in _noted.get():
            noted.add(name)


def current_values() -> dict[str, str | None]:
    return {name: _value_of(name) for name in sorted(_names)}


class SecretValues:
    """The driver's values, on their way to a worker. Raises if one of the ``required`` variables is not set."""

    def __init__(self, required: Iterable[str] = ()) -> None:
        for name in sorted(required):
            Secret(name).get()
        plain = json.dumps(current_values()).encode()
        self.digest = hmac.new(_SALT, plain, "sha256").hexdigest() if _names else ""
        """For the key of a cached model, which may have read a value when it loaded."""
        self._origin, self._pad = _this_process(), uuid.uuid4().bytes
        self._scrambled = _scrambled(plain, self._pad)

    def receive(self) -> None:
        """From now on, ``Secret.get`` answers with these values in this process."""
        if self.digest and self._origin != _this_process():
            values = json.loads(_scrambled(self._scrambled, self._pad))
            _received.update(values)
            _names.update(values)
            for value in filter(None, values.values()):
                hide(value)


def _value_of(name: str) -> str | None:
    if value := _received[name] if name in _received else os.environ.get(name):
        hide(value)
    return value or None


def _missing(name: str) -> MissingSecretError:
    return MissingSecretError(
        f"zs.Secret({name!r}) has no value: set the environment variable {name} on the driver. If it is set, and "
        "the model works out the name as it runs, also make that Secret on the driver before the job starts"
    )


def _this_process() -> tuple[bytes, int]:
    return _SALT, os.getpid()


def _scrambled(data: bytes, pad: bytes) -> bytes:
    """Its own reverse. This is no encryption: it keeps the values out of logs and dumps that quote a task's bytes."""
    stream = hashlib.shake_256(pad).digest(len(data))
    return bytes(a ^ b for a, b in zip(data, stream, strict=True))
