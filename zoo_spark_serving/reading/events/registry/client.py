"""Asking a schema registry, through Confluent's client."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from ....core.errors import ConfigError, DecodeError, OutageError, Retryable, describe, require
from ....core.stages import UNTIMED, doing
from ....models.outages import patiently

T = TypeVar("T")

EXTRA = "registry"
PATIENCE_SECONDS = 600
"""For a worker that needs a schema."""
_REQUEST_SECONDS = 8
_USER_INFO = "basic.auth.user.info"
_NO_SUCH_SCHEMA = range(40401, 40404)
_NUMBERS = ("timeout", "max.retries", "retries.wait.ms", "retries.max.wait.ms", "cache.capacity")


@dataclass(frozen=True)
class Registry:
    address: str
    """Without a login, and so safe to log."""
    settings: Mapping[str, Any] = field(repr=False, hash=False)

    @classmethod
    def of(cls, given: str | Mapping[str, Any]) -> Registry:
        """From a URL, which may hold a login, or the settings of Confluent's ``SchemaRegistryClient``."""
        settings = dict(given) if isinstance(given, Mapping) else {"url": given}
        urls = [_parsed(url) for url in str(settings.get("url")).split(",")]
        if urls[0].username:
            settings[_USER_INFO] = f"{unquote(urls[0].username)}:{unquote(urls[0].password or '')}"
        address = ",".join(url._replace(netloc=url.netloc.rpartition("@")[2]).geturl() for url in urls)
        numbers = {name: int(text) for name in _NUMBERS if (text := str(settings.get(name))).isdecimal()}
        return cls(
            address, {"timeout": _REQUEST_SECONDS, "max.retries": 0, **settings, **numbers, "url": address}
        )

    def client(self) -> Any:
        library = require("confluent_kafka.schema_registry", EXTRA)
        try:
            return library.SchemaRegistryClient(dict(self.settings))
        except (ValueError, TypeError, OSError) as error:
            raise ConfigError(f"the schema registry's settings are wrong: {self._told(error)}") from None

    def check(self) -> None:
        """Raises ``ConfigError`` for a wrong address or login, and ``Retryable`` in an outage."""
        client = self.client()
        # It need not have this schema, nor show it to this user.
        with contextlib.suppress(DecodeError, PermissionError):
            self._asked(lambda: client.get_schema(1))

    def ask(self, call: Callable[[], T]) -> T:
        """Waits out an outage. Raises ``DecodeError`` only where the registry says that there is no such schema."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                with doing("waiting", UNTIMED):
                    return patiently(lambda: self._asked(call))
            except PermissionError as error:
                raise ConfigError(str(error)) from None
            except OutageError:
                if time.monotonic() > deadline:
                    raise

    def _asked(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except Exception as error:
            status, code = getattr(error, "http_status_code", None), getattr(error, "error_code", None)
            told = f"the schema registry at {self.address}"
            if status == 404 and code in _NO_SUCH_SCHEMA:
                raise DecodeError(f"{told} does not have it") from None
            if status == 404:
                raise ConfigError(
                    f"{self.address} answers, but not as a schema registry; check the URL's path"
                ) from None
            if status in (401, 403):
                kind = ConfigError if status == 401 else PermissionError
                raise kind(f"{told} refuses this job's login: {self._told(error)}") from None
            raise Retryable(f"{told} does not answer: {self._told(error)}") from None

    def _told(self, error: Exception) -> str:
        text = describe(error)
        for name, value in self.settings.items():
            if any(word in name for word in ("user.info", "password", "secret", "token", "proxy")):
                for secret in filter(None, (str(value), str(value).partition(":")[2])):
                    text = text.replace(secret, "[hidden]")
        return text


def _parsed(url: str) -> Any:
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.path:
            return parts
    except ValueError:
        pass
    # Not quoted, since it may hold a password.
    raise ConfigError(
        "schema_registry must be an http:// or https:// URL, with any password in it URL-encoded"
    )
