"""The connection to Redis, and the names of one Zoo job's keys there. The driver and the workers both use this."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from ...core.errors import ConfigError, require

RESULT_PREFIX = "cluster-serving_"
OFFSET_FORMAT = 1
_OLDEST_REDIS = (6, 2)
_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Queue:
    """A Redis stream of requests called ``name``, and the hashes that hold its results."""

    url: str = field(repr=False)
    """``host:port``, or a ``redis://`` or ``rediss://`` URL, which may hold a password."""
    name: str

    @property
    def client(self) -> Any:
        return _client(self._full_url)

    @property
    def address(self) -> str:
        """The host and port without the password, for messages."""
        return urlsplit("//" + self._full_url.partition("://")[2].rpartition("@")[2]).netloc or "its socket"

    @property
    def _full_url(self) -> str:
        return self.url if "://" in self.url else f"redis://{self.url}"

    def result_name(self, uri: bytes) -> bytes:
        return f"{RESULT_PREFIX}{self.name}:".encode() + uri

    @property
    def errors(self) -> Any:
        """The module ``redis.exceptions``, which is imported only when Redis is used."""
        return require("redis", "redis").exceptions

    def temporary_errors(self) -> tuple[type[Exception], ...]:
        names = "ConnectionError", "TimeoutError", "OutOfMemoryError", "ExecAbortError", "ReadOnlyError"
        return tuple(getattr(self.errors, name) for name in names)

    def reconnect(self) -> None:
        """Closes the idle connections, so that the next command opens a new one.

        After a failover the address leads to the new primary, but an open connection stays with the old one.
        """
        self.client.connection_pool.disconnect(inuse_connections=False)

    def check_offset(self, offset: dict[str, Any]) -> None:
        if offset.get("format") != OFFSET_FORMAT:
            raise ConfigError(
                f"the checkpoint's Redis offset has format {offset.get('format')!r}; this release reads "
                f"format {OFFSET_FORMAT}"
            )
        if offset["queue"] != self.name:
            raise ConfigError(
                f"the checkpoint belongs to the Redis stream {offset['queue']!r}, not {self.name!r}; use a new one"
            )

    def check_usable(self) -> None:
        if problem := self.problem():
            raise ConfigError(problem)

    def problem(self) -> str | None:
        errors = self.errors
        try:
            server = self.client.info()
            if server.get("cluster_enabled"):
                return f"Redis at {self.address} runs in cluster mode; Zoo's protocol needs a single primary"
            version, kind = server["redis_version"], self.client.type(self.name).decode()
        except ValueError:  # The error's own text may quote the password.
            return "the Redis address must be HOST:PORT, or a redis:// or rediss:// URL with its password URL-encoded"
        except errors.RedisError as error:
            return f"cannot use Redis at {self.address}: {error}"
        if tuple(map(int, str(version).split(".")[:2])) < _OLDEST_REDIS:
            return f"Redis at {self.address} is version {version}; trimming a stream by id needs 6.2 or later"
        if server.get("role") == "slave":
            self.reconnect()
            return f"Redis at {self.address} is a replica, which takes no writes; the job needs the primary"
        if kind not in ("stream", "none"):
            return f"the Redis key {self.name!r} is a {kind}, not a stream of requests"
        return None


@lru_cache(maxsize=8)
def _client(url: str) -> Any:
    return require("redis", "redis").Redis.from_url(
        url, socket_connect_timeout=_TIMEOUT_SECONDS, socket_timeout=6 * _TIMEOUT_SECONDS
    )
