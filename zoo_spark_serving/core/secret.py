"""``zs.Secret``, and recognising a key or password that a user has written out in plain text.

The pickle of a Secret holds only the name of its environment variable. The driver sends the values with each task,
in ``SecretValues``, so they are in no file that ships a model and do not count for ``model_version``.

``masked`` finds plain keys by their form, or by the name that they are kept under. What it matches cannot be saved
and does not count for the version. So its rules are narrow: a vocabulary, a column name or a hash must never match.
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

from .errors import HIDDEN, ConfigError, MissingSecretError, hidden_values, hide

_SALT = uuid.uuid4().bytes
"""The salt keeps a digest from giving a value away. With the process id, it also identifies this process."""

_names: set[str] = set()
"""The name of every Secret made in this process.

The driver sends the values of all of them, since a Secret that an installed package holds appears in no pickle.
"""
_received: dict[str, str | None] = {}
"""The values that were given as text, and in a worker those from the driver. None is a variable that is not set."""
_noted: contextvars.ContextVar[tuple[set[str], ...]] = contextvars.ContextVar("_noted", default=())
"""For each open ``secrets_pickled`` block, the set in which it collects names."""


_GIVEN = "GIVEN_AS_TEXT_"
_SHORTEST = 8
"""A text with fewer characters than this is never taken for a secret."""

# Each kind of key has a fixed beginning, and then a pattern for the rest.
_KEYS = {
    "sk-": r"(?=[\w-]{0,200}?[A-Za-z0-9]{16})[\w-]+",  # OpenAI, Anthropic and the services that copy them
    "sk_live_": r"[A-Za-z0-9]{16,}",  # Stripe
    "rk_live_": r"[A-Za-z0-9]{16,}",
    "gsk_": r"[A-Za-z0-9]{40,}",  # Groq
    "hf_": r"[A-Za-z0-9]{30,}",  # Hugging Face
    "dapi": r"[0-9a-f]{32}(?:-\d)?",  # Databricks
    "AKIA": r"[A-Z2-7]{16}",  # AWS
    "AIza": r"[\w-]{35}",  # Google
    "gh": r"[pousr]_[A-Za-z0-9]{36,}",  # GitHub
    "github_pat_": r"\w{40,}",
    "glpat-": r"[\w-]{20,}",  # GitLab
    "xox": r"[abpr]-\d+-[A-Za-z0-9-]{10,}",  # Slack
    "eyJ": r"[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{16,}",  # a signed JSON Web Token
    "Bearer ": r"(?=[\w.~+/-]*\d)[\w.~+/=-]{16,}",
    "-----BEGIN ": r"[A-Z ]*PRIVATE KEY-----[\w\s+/=:,\\-]{40,}",
}
_KEY_PATTERNS = {
    start: re.compile(rf"{start}(?<![A-Za-z0-9]{start}){rest}(?![A-Za-z0-9])", re.ASCII)
    for start, rest in _KEYS.items()
}
_PASSWORD_IN_URL = re.compile(r"(://[^\s/:@]*:)([^\s/@{}<>%$][^\s/@]*)(?=@)")
_PASSWORD_NAME = r"password|passwd|passphrase|pwd"
_KEY_NAME = r"(?:api|access|account|auth|private|secret|subscription)[ _-]?key|secret|token|authorization"
_NAME = re.compile(rf"(?:(?P<password>{_PASSWORD_NAME})|{_KEY_NAME})$", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"=([^\s&;'\"]{8,})")


class Secret:
    """An API key or a password, read from an environment variable of the driver.

    ``get()`` gives the value, on the workers too. The value is in no saved model, ``model_version``, repr or
    error message.

    Args:
        name: The name of the environment variable.

    Call ``get()`` inside the function that needs the value. A variable that is not set fails the job. The value
    travels with Spark's tasks, so it is as safe as your cluster's network. What your own code prints is not
    cleaned.
    """

    def __init__(self, name: str) -> None:
        if not is_variable_name(name):  # The message leaves it out, since it may be the value itself.
            raise ConfigError(
                'zs.Secret takes the name of an environment variable, as in zs.Secret("API_KEY"), and not its value'
            )
        self.name = name
        _names.add(name)

    def get(self) -> str:
        """Returns the value. If the variable is unset or empty, it raises a ``ConfigError`` that fails the job."""
        if (value := _value_of(self.name)) is None and was_given_as_text(self):
            raise MissingSecretError(
                "the key was given as text, and so was not stored; give it as a zs.Secret"
            )
        if value is None:
            raise MissingSecretError(
                f"zs.Secret({self.name!r}) has no value: set the environment variable {self.name} on the driver. If it "
                "is set, and the model works out the name as it runs, also make that Secret on the driver before the "
                "job starts"
            )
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


def given_as_text(value: str) -> Secret:
    """A Secret for a key that the user has passed as a string, so that the key is kept out of every pickle."""
    secret = Secret(_GIVEN + hmac.new(_SALT, value.encode(), "sha256").hexdigest()[:16])
    _received[secret.name] = value
    hide(value)
    return secret


def was_given_as_text(secret: Secret) -> bool:
    return secret.name.startswith(_GIVEN)


def is_variable_name(name: object) -> bool:
    """Whether this can name an environment variable, and does not look like a secret itself."""
    return isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z_]\w*", name)) and masked(name) == name


@contextlib.contextmanager
def secrets_pickled() -> Iterator[set[str]]:
    """Gives a set that collects the names of the Secrets that are pickled in the block, at any depth."""
    names: set[str] = set()
    token = _noted.set((*_noted.get(), names))
    try:
        yield names
    finally:
        _noted.reset(token)


def note_secrets(names: Iterable[str]) -> None:
    """Records that what is being pickled needs the Secrets of these names."""
    for name in names:
        _names.add(name)
        for noted in _noted.get():
            noted.add(name)


def current_values() -> dict[str, str | None]:
    return {name: _value_of(name) for name in sorted(_names)}


class SecretValues:
    """The driver's values, on their way to a worker. Making one raises if a ``required`` variable is not set."""

    def __init__(self, required: Iterable[str] = ()) -> None:
        for name in sorted(required):
            Secret(name).get()
        plain = json.dumps(current_values()).encode()
        self.digest = hmac.new(_SALT, plain, "sha256").hexdigest() if _names else ""
        """This is part of a worker's cache key, since a cached model may have read an old value when it loaded."""
        self._origin, self._pad = (_SALT, os.getpid()), uuid.uuid4().bytes
        self._scrambled = _scrambled(plain, self._pad)

    def receive(self) -> None:
        """From now on, ``Secret.get`` answers with these values in this process."""
        if self.digest and self._origin != (_SALT, os.getpid()):
            values = json.loads(_scrambled(self._scrambled, self._pad))
            _received.update(values)
            _names.update(values)
            for value in filter(None, values.values()):
                hide(value)


def _value_of(name: str) -> str | None:
    if value := _received[name] if name in _received else os.environ.get(name):
        hide(value)
    return value or None


def _scrambled(data: bytes, pad: bytes) -> bytes:
    """Scrambles or unscrambles. This is no encryption: it only keeps values out of logs that quote a task's bytes."""
    stream = hashlib.shake_256(pad).digest(len(data))
    return bytes(a ^ b for a, b in zip(data, stream, strict=True))


def masked(text: str, name: str = "") -> str:
    """Returns ``text`` with ``<secret>`` in place of each secret.

    ``name`` is the variable, attribute or key under which the text is kept.
    """
    if len(text) < _SHORTEST:
        return text
    for value in hidden_values():  # Any value that a zs.Secret has returned is a secret.
        text = text.replace(value, HIDDEN) if len(value) >= _SHORTEST else text
    for start, pattern in _KEY_PATTERNS.items():
        text = pattern.sub(HIDDEN, text) if start in text else text
    if "://" in text:
        text = _PASSWORD_IN_URL.sub(lambda it: it[1] + HIDDEN if _is_password(it[2]) else it[0], text)
    text = _ASSIGNMENT.sub(_masked_assignment, text)
    return HIDDEN if _is_secret(text, name) else text


def _masked_assignment(found: re.Match[str]) -> str:
    """Masks the value in ``password=...``, as in a URL's query or a connection string."""
    name = found.string[max(found.start() - 40, 0) : found.start()]
    return f"={HIDDEN}" if _is_secret(found[1], name) else found[0]


def is_secrets_name(name: str) -> bool:
    return bool(_NAME.search(name))


def _is_secret(text: str, name: str) -> bool:
    if not (found := _NAME.search(name)):
        return False
    if found["password"]:
        return _is_password(text)
    key = re.fullmatch(r"(?:(?:Basic|Bearer|Token) )?([\w.~+/=-]{16,})", text, re.ASCII)
    return key is not None and _looks_random(key[1])


def _is_password(text: str) -> bool:
    return bool(re.fullmatch(r"\S{8,}", text)) and _looks_random(text)


def _looks_random(text: str) -> bool:
    """Tells a key from a name such as ``feature_12``, which has one case and keeps its digits together."""
    has_all_kinds = all(re.search(kind, text) for kind in ("[a-z]", "[A-Z]", "[0-9]"))
    return has_all_kinds or len(re.findall(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])", text)) >= 3
