"""``zs.Endpoint``: where a model server is, the key for it, and the job's limits."""

from __future__ import annotations

import contextlib
import ipaddress
import math
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from ....core.config import check_arguments
from ....core.errors import ConfigError, did_you_mean, require_trust
from ....core.secret import Secret, given_as_text, masked, was_given_as_text
from ....core.tracebacks import public_class
from ....storage.remote import scheme_of

APIS = ("chat", "embeddings", "kserve", "mlflow")
_SECRET_NAME = re.compile(
    r"auth|key|token|secret|password|cookie|credential|signature|^sig$|^code$", re.IGNORECASE
)
"""A header or a parameter of the URL with such a name is taken to hold a secret."""
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_WHOLE_NUMBERS = ("concurrency", "max_total_tokens")
_TOKEN_LIMITS = ("tokens_per_minute", "max_total_tokens")


@public_class
@dataclass(frozen=True, repr=False)
class Endpoint:
    """A model on a server. It goes wherever a model does, and its limits hold for the whole job.

    Args:
        url: For ``"chat"`` and ``"embeddings"``, the base URL, which usually ends in ``/v1``. Otherwise the server's.
        api: ``"chat"`` or ``"embeddings"`` in OpenAI's protocol, ``"kserve"`` for KServe v2, or ``"mlflow"``.
        model: The model's name on the server.
        api_key: A ``zs.Secret``, which is sent as a bearer token.
        headers: Further HTTP headers. A value may be a ``zs.Secret``.
        concurrency: The most requests in flight. By default it grows while the server keeps up.
        requests_per_minute: A limit on requests, which are then spaced evenly.
        tokens_per_minute: A limit on tokens in and out.
        max_total_tokens: The job stops before it would use more tokens than this.
        cache: A folder that keeps answers between jobs. A path without a scheme is on the driver.

    Limits:
        The driver keeps the count, and each worker asks it before a request. Two applications do not know of each
        other, so divide a limit between them. A budget holds for one DataFrame, UDF, ``run`` or ``predict``, and
        for a stream until its process ends. Under a schema or a budget, a reply may have 2,048 tokens unless
        ``params`` has another ``max_tokens``. The Scorer's ``timeout`` is the time for one request, which is ten
        minutes by default. A request that is sent again after a time-out may be billed twice.

        Under Spark Connect the workers cannot reach your process. There ``transform`` and ``run`` keep to the
        limits by using one task, and a UDF with limits is refused, as is ``max_total_tokens``.

    Input:
        Without a ``prompt``, a chat model takes one column of texts, of images, or of messages as
        ``array<struct<role, content>>``. A row's messages cannot name a URL or a file for the server to open.
        Embeddings, KServe and MLflow get many rows in a request, and ``takes="table"`` sends the last two named
        columns. Where nothing gives the prediction's type, one row is sent early to learn it.

    The cache:
        It is a folder of Parquet files with the answers and hashes of the prompts, and jobs may share it. Errors
        are not kept. Nothing expires, so delete the folder to start afresh. With a ``temperature`` above 0, or
        ``deterministic=False``, equal prompts get an answer each.

    The key:
        A key that is given as a string works, but that Scorer cannot be saved. ``OPENAI_API_KEY`` is used unasked
        only for OpenAI's own host. No redirect is followed, and a key in the URL is refused.

    Particular servers:
        - llama.cpp answers from its one model whatever name is asked for, so another ``model`` is refused.
        - Ollama cuts a long text without saying so. A row that fills the context gets an error, but early messages
          that it drops from a chat can go unseen.
        - Text Embeddings Inference should be started without automatic truncation, which cannot be seen.
        - MLflow answers every exception with status 400, so an outage behind it becomes rows' errors. It ignores
          ``params`` that the model does not declare. Use its major version of pandas where texts may be missing.
        - MLServer gives an undeclared output as an array. In a table, only float columns may hold nulls.
    """

    url: str
    _: KW_ONLY
    api: str = "chat"
    model: str | None = None
    api_key: Secret | str | None = None
    headers: Mapping[str, Secret | str] | None = None
    concurrency: int | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    max_total_tokens: int | None = None
    cache: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.api not in APIS:
            raise ConfigError(f"Endpoint: there is no api {self.api!r}; {did_you_mean(self.api, APIS)}")
        if not (self.model is None or (isinstance(self.model, str) and self.model)):
            raise ConfigError(f"Endpoint: model must be a name, got {self.model!r}")
        self._check_url()
        key = Secret("OPENAI_API_KEY") if self._is_openais_own and self.api_key is None else self.api_key
        vars(self).update(
            api_key=None if key is None else _as_secret(key, "api_key"),
            headers=self._checked_headers(),
            cache=None if self.cache is None else _absolute(self.cache),
            **self._checked_limits(),
        )

    def __repr__(self) -> str:
        return f"Endpoint({', '.join(f'{name}={value!r}' for name, value in self._given().items())})"

    def _version_parts(self) -> dict[str, Any]:
        """What may decide the answers. The key, the limits and the cache do not."""
        plain = {
            name.lower(): value for name, value in (self.headers or {}).items() if isinstance(value, str)
        }
        return {
            "url": self.url.rstrip("/"),
            "api": self.api,
            "model": self.model,
            "headers": sorted(plain.items()),
        }

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc

    @property
    def is_on_this_machine(self) -> bool:
        name = urlsplit(self.url).hostname or ""
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(name).is_loopback
        return name == "localhost"

    @property
    def _is_openais_own(self) -> bool:
        """Only this host gets the usual environment variable unasked."""
        return self.url.startswith("https://api.openai.com/") and not self.headers

    def to_spec(self) -> dict[str, Any]:
        """The arguments as plain data, in which a secret is ``{"Secret": NAME}``."""

        def plain(value: Any, name: str) -> Any:
            if isinstance(value, Secret) and was_given_as_text(value):
                raise ConfigError(
                    f"the endpoint's {name} was given as text, and anyone who can read the saved folder could read "
                    'it. Keep it in an environment variable, and pass zs.Secret("ITS_NAME")'
                )
            if isinstance(value, Mapping):
                return {key: plain(each, f"header {key}") for key, each in value.items()}
            return {"Secret": value.name} if isinstance(value, Secret) else value

        return {name: plain(value, name) for name, value in self._given().items()}

    @classmethod
    def from_spec(cls, spec: Any, trust: bool) -> Endpoint:
        """Reads what ``to_spec`` gives. A model's file could name any host and any variable, so it needs ``trust``."""

        def value_of(value: Any) -> Any:
            if isinstance(value, dict):
                is_secret = list(value) == ["Secret"]
                return (
                    Secret(value["Secret"])
                    if is_secret
                    else {key: value_of(each) for key, each in value.items()}
                )
            return value

        check_arguments(cls, spec, "Endpoint")
        endpoint = cls(**{name: value_of(value) for name, value in spec.items()})
        if not endpoint.is_on_this_machine:
            sent = [
                each
                for each in (endpoint.api_key, *(endpoint.headers or {}).values())
                if isinstance(each, Secret)
            ]
            variables = "".join(
                f" and the value of {each.name}" for each in sent if not was_given_as_text(each)
            )
            require_trust(trust, f"it sends your rows{variables} to {endpoint.host}", runs_code=False)
        return endpoint

    def _given(self) -> dict[str, Any]:
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}

    def _check_url(self) -> None:
        try:
            parts = urlsplit(self.url)
            is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except (ValueError, TypeError, AttributeError):
            is_url = False
        if not is_url or re.search(r"[\s#]", self.url):
            # The message leaves the URL out, since a key may have been passed in its place.
            raise ConfigError(
                "Endpoint: url must be an HTTP or HTTPS address, such as http://localhost:8000/v1"
            )
        has_a_key = any(_SECRET_NAME.search(name) for name, _ in parse_qsl(parts.query))
        if "@" in parts.netloc or has_a_key or masked(self.url) != self.url:
            raise ConfigError(
                "Endpoint: the url holds a key or a password, which logs would show; use api_key or headers"
            )

    def _checked_headers(self) -> dict[str, Secret | str] | None:
        if not isinstance(self.headers, Mapping | None):
            raise ConfigError(f"Endpoint: headers must be a dict, got a {type(self.headers).__name__}")
        headers: dict[str, Secret | str] = {}
        for name, value in (self.headers or {}).items():
            if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
                raise ConfigError("Endpoint: each key of headers must be a header's name, such as X-Team")
            if name.lower() == "authorization" and self.api_key is not None:
                raise ConfigError(
                    "Endpoint: api_key is sent as the header Authorization, so give only one of them"
                )
            is_plain = isinstance(value, str) and not _SECRET_NAME.search(name) and masked(value) == value
            headers[name] = value if is_plain else _as_secret(value, f"the header {name}")
        return headers or None

    def _checked_limits(self) -> dict[str, Any]:
        limits: dict[str, Any] = {}
        for name in ("concurrency", "requests_per_minute", *_TOKEN_LIMITS):
            if (value := getattr(self, name)) is None:
                continue
            is_number = (
                isinstance(value, numbers.Real)
                and not isinstance(value, bool)
                and 0 < float(value) < math.inf
            )
            if not is_number or (name in _WHOLE_NUMBERS and value != int(value)):
                expected = "a whole number" if name in _WHOLE_NUMBERS else "a number"
                raise ConfigError(f"Endpoint: {name} must be {expected} above 0, got {value!r}")
            if name in _TOKEN_LIMITS and self.api not in ("chat", "embeddings"):
                raise ConfigError(f"Endpoint: api={self.api!r} counts no tokens, so leave {name} out")
            limits[name] = int(value) if value == int(value) else float(value)
        return limits


def _as_secret(value: Any, what: str) -> Secret:
    if isinstance(value, Secret):
        return value
    if not isinstance(value, str) or not value.strip():
        got = "an empty string" if isinstance(value, str) else f"a {type(value).__name__}"
        raise ConfigError(f'Endpoint: {what} must be a zs.Secret("ITS_NAME") or a string, got {got}')
    return given_as_text(value)


def _absolute(folder: Any) -> str:
    if not isinstance(folder, str | os.PathLike) or not (path := os.fspath(folder)):
        raise ConfigError(f"Endpoint: cache must be the path of a folder, got {folder!r}")
    return path if scheme_of(path) else os.path.abspath(os.path.expanduser(path))
