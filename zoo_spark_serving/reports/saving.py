"""Showing a report in a notebook, and saving it as JSON or HTML."""

from __future__ import annotations

import abc
import contextlib
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError, without_secrets
from ..storage.remote import scheme_of
from .pages.layout import Page, PageVerdict


class Presentable(abc.ABC):
    """What has a form in JSON and a page."""

    @abc.abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _page(self, is_brief: bool = False) -> Page:
        """A notebook keeps every output in its file, so it gets a brief page."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this to a local file. An earlier file is replaced only once the new one is whole.

        Args:
            path: A name that ends in ``.html``, for a page with charts that needs no network, or in ``.json``,
                for ``to_dict()``.
        """
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"save: expected the path of a file, got a {type(path).__name__}")
        name = os.path.expanduser(path)
        if scheme_of(name) or Path(name).suffix.lower() not in (".html", ".json"):
            raise ConfigError(
                f"save: expected a local file that ends in .html or .json, got {without_secrets(name)!r}"
            )
        write_whole(name, self._page().document() if is_html(name) else as_json(self.to_dict()))

    def _repr_html_(self) -> str:
        return self._page(is_brief=True).fragment()


def write_outcome(path: str, found: Presentable | None, version: int, error: str | None) -> None:
    """Writes a command's ``--report``: a page if the name ends in ``.html``, and otherwise JSON with an ``error``."""
    if not is_html(path):
        write_whole(path, as_json((found.to_dict() if found else {"version": version}) | {"error": error}))
        return
    page = found._page() if found else Page(PageVerdict("neutral", ""))
    if error and page.verdict.tone != "stopped":
        page = page._replace(
            verdict=PageVerdict("stopped", "The job did not succeed.", error[0].upper() + error[1:])
        )
    write_whole(path, page.document())


def is_html(path: str) -> bool:
    return Path(path).suffix.lower() == ".html"


def as_json(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"


def write_whole(path: str, text: str) -> None:
    """The file keeps its permissions, and a link stays a link. A pipe or a device is simply written to."""
    content, given = text.encode(), Path(path)
    if given.parent == Path("/dev") or (given.exists() and not given.is_file()):
        given.write_bytes(content)
        return
    target = given.resolve()
    unfinished = target.with_name(f".{uuid.uuid4().hex}.unfinished")
    try:
        with unfinished.open("xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(target, unfinished)
            file.write(content)
        unfinished.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), path) from None
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()
