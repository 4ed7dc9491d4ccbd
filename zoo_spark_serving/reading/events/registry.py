"""Reading messages in Confluent's wire format: a zero byte, a schema's id, and then Avro, Protobuf or JSON.

A ``Registry`` asks the schema registry through Confluent's client, and tells an outage from a bad message.
``Schemas`` keeps a decoder for each schema that a worker has met.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from ...codecs.wire import json_text
from ...core.errors import ConfigError, DecodeError, OutageError, Retryable, ScoringError, describe, require
from ...core.stages import UNTIMED, doing
from ...core.tensors import Limits
from ...models.blame import patiently
from .protobuf import EXTRA, is_standard_file, protobuf_reader

T = TypeVar("T")

Read = Callable[[bytes], Any]
"""Decodes the bytes that follow the schema's id."""

PATIENCE_SECONDS = 600
"""How long a worker waits for a registry that does not answer. Then its task fails."""
_REQUEST_SECONDS = 8
_USER_INFO = "basic.auth.user.info"
_NO_SUCH_SCHEMA = range(40401, 40404)
"""The registry's error codes for an unknown subject, version or schema."""
_NUMBERS = ("timeout", "max.retries", "retries.wait.ms", "retries.max.wait.ms", "cache.capacity")
"""The client's settings that must be integers, though a properties file gives them as text."""

_HEADER_BYTES = 5
_MOST_SCHEMAS = 1024
_DOUBT_SECONDS = 10
"""How long an unknown id is refused before the registry is asked again, since it may be registered later."""
_AS_DESCRIPTOR = "serialized"


@dataclass(frozen=True)
class Registry:
    address: str
    """The URL without its login, which is safe to log."""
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
        defaults = {"timeout": _REQUEST_SECONDS, "max.retries": 0}
        return cls(address, {**defaults, **settings, **numbers, "url": address})

    def client(self) -> Any:
        library = require("confluent_kafka.schema_registry", EXTRA)
        try:
            return library.SchemaRegistryClient(dict(self.settings))
        except (ValueError, TypeError, OSError) as error:
            raise ConfigError(
                f"the schema registry's settings are wrong: {self._without_secrets(error)}"
            ) from None

    def check(self) -> None:
        """Raises ``ConfigError`` for a wrong path or login, and ``Retryable`` if nothing answers."""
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
        except Exception as error:  # The client passes on the errors of its HTTP and login libraries.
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
                raise kind(f"{told} refuses this job's login: {self._without_secrets(error)}") from None
            raise Retryable(f"{told} does not answer: {self._without_secrets(error)}") from None

    def _without_secrets(self, error: Exception) -> str:
        text = describe(error)
        for name, value in self.settings.items():
            if any(word in name for word in ("user.info", "password", "secret", "token", "proxy")):
                for secret in filter(None, (str(value), str(value).partition(":")[2])):
                    text = text.replace(secret, "[hidden]")
        return text


def _parsed(url: str) -> Any:
    try:
        parts = urlsplit(url.strip())
        # An @ after the host means that a password's own /, ? or # has ended the host too early.
        is_cut = "@" in parts.path + parts.query + parts.fragment
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not is_cut:
            return parts
    except ValueError:
        pass
    # The message does not show the URL, which may hold a password.
    raise ConfigError(
        "schema_registry must be an http:// or https:// URL, with any password in it URL-encoded"
    )


class Schemas:
    """One worker's cache. An id always means the same schema."""

    def __init__(self, registry: Registry, limits: Limits) -> None:
        self._registry, self._limits, self._client = registry, limits, registry.client()
        self._reader = functools.lru_cache(_MOST_SCHEMAS)(self._reader_for)
        self._refused: dict[int, tuple[float, str]] = {}

    def read(self, payload: bytes) -> Any:
        if len(payload) < _HEADER_BYTES:
            raise DecodeError(
                f"the message starts like Confluent's wire format, but has only {len(payload)} bytes"
            )
        id = int.from_bytes(payload[1:_HEADER_BYTES], "big")
        read = self._known_reader(id)
        try:
            return read(payload[_HEADER_BYTES:])
        except Exception as error:  # MemoryError too: junk can claim any length.
            raise DecodeError(f"the message does not fit its schema, id {id}: {describe(error)}") from None

    def _known_reader(self, id: int) -> Read:
        until, reason = self._refused.get(id, (0.0, ""))
        if not reason or time.monotonic() > until:
            try:
                return self._reader(id)
            except DecodeError as error:
                reason = f"the message names the schema with id {id}, but {error}"
            if len(self._refused) >= _MOST_SCHEMAS:
                self._refused.clear()
            self._refused[id] = time.monotonic() + _DOUBT_SECONDS, reason
        raise DecodeError(reason)

    def _reader_for(self, id: int) -> Read:
        if id >= 2**31:  # A registry would answer that with an error of another kind.
            raise DecodeError("ids are 32-bit signed integers")
        schema = self._registry.ask(lambda: self._client.get_schema(id, fmt=_AS_DESCRIPTOR))
        if _rewrites_fields(schema):
            raise DecodeError(
                "that has rules that transform fields, such as encryption, which are not run here"
            )
        try:
            return self._compiled(schema)
        except ScoringError:
            raise
        except Exception as error:  # The schema parsers raise all kinds of errors.
            raise DecodeError(f"that cannot be used: {describe(error)}") from None

    def _compiled(self, schema: Any) -> Read:
        if schema.schema_type == "JSON":
            return lambda body: json_text.parse(body, self._limits)
        if schema.schema_type == "PROTOBUF":
            return protobuf_reader(schema.schema_str, dict(self._referenced(schema, is_standard_file)))
        return _avro_reader(schema.schema_str, dict(self._referenced(schema)))

    def _referenced(
        self, schema: Any, is_known: Callable[[str], bool] = lambda name: False
    ) -> Iterator[tuple[str, str]]:
        """The name and text of each schema that this one refers to, each after those that it needs itself."""
        for each in schema.references or ():
            if not is_known(each.name):
                fetch = functools.partial(
                    self._client.get_version, each.subject, each.version, True, _AS_DESCRIPTOR
                )
                other = self._registry.ask(fetch).schema
                yield from self._referenced(other, is_known)
                yield each.name, other.schema_str


def _rewrites_fields(schema: Any) -> bool:
    """Whether the schema has a rule such as decryption. Those are not run, so the model would get the ciphertext."""
    rules = [
        rule
        for kind in ("domain_rules", "encoding_rules")
        for rule in getattr(schema.rule_set, kind, None) or ()
    ]
    return any(rule.kind == "TRANSFORM" and rule.mode != "WRITE" and not rule.disabled for rule in rules)


def _avro_reader(text: str, referenced: dict[str, str]) -> Read:
    fastavro, named = require("fastavro", EXTRA), dict[str, Any]()
    for other in referenced.values():
        fastavro.parse_schema(json.loads(other), named)
    schema = fastavro.parse_schema(json.loads(text), named)

    def read(body: bytes) -> Any:
        event = fastavro.schemaless_reader(stream := io.BytesIO(body), schema, None)
        if left := len(body) - stream.tell():
            raise DecodeError(f"{left:,} bytes follow the Avro record")
        return event

    return read
