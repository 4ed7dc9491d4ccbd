"""The ``stream`` command also takes the ``config.yaml`` of Analytics Zoo and BigDL as its job file.

- ``modelPath``, ``jobName``, ``redisUrl`` and ``redisSecureEnabled`` have Zoo's meaning.
- ``kafkaUrl`` serves Kafka, with BigDL's topic names, in place of Redis.
- ``postProcessing: topN(n)`` gives Zoo's ``topN`` text.
- ``imageResize`` gives the model images as Zoo does: BGR, channels first, from 0 to 255.
- ``inputAlreadyBatched``, ``modelEncrypted``, ``recordEncrypted`` and ``pickTopN(n)`` are refused, since ignoring
  them would change answers. Zoo's other keys are ignored, with a warning.

Our own keys may stand in the same file. The checkpoint is ``<jobName>-checkpoint`` beside it, unless one is given.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Collection
from typing import Any

from ...core.errors import ConfigError

log = logging.getLogger(__name__)

_REFUSED = {
    "inputAlreadyBatched": "send one instance in each request; they are batched here",
    "modelEncrypted": "decrypt the model first",
    "recordEncrypted": "send plain records over TLS",
}
_ADVICE = {
    "corenumberpermachine": "set the cores with --master, as in local[4]",
    "modelparallelism": "each of Spark's tasks runs one copy of the model",
    "threadpermodel": "set spark.task.cpus",
    "redismaxmemory": "set maxmemory in Redis itself",
    "redissecuretruststorepath": "add ?ssl_ca_certs=FILE.pem to redisUrl",
}
_READ = (
    "modelpath", "jobname", "redisurl", "kafkaurl", "redissecureenabled", "postprocessing", "imageresize",
)  # fmt: skip
"""The keys of Zoo's that ``translate`` turns into options, in lower case."""


def translate(document: dict[str, Any], our_keys: Collection[str]) -> dict[str, Any]:
    """Returns the job file that Zoo's ``document`` stands for.

    A document without ``modelPath`` is not Zoo's, and is returned as it is. Any of ``our_keys`` in the document
    overrides the value that Zoo's keys imply.
    """
    zoo = {str(key).lower(): value for key, value in document.items() if value is not None}
    if not any(str(key).lower() == "modelpath" for key in document):
        return document
    for key, advice in _REFUSED.items():
        if _is_on(zoo.get(key.lower())):
            raise ConfigError(f"Zoo's {key} is not supported: {advice}")
    understood = {*_READ, *map(str.lower, _REFUSED), *our_keys}
    for key in document:
        if (lower := str(key).lower()) in zoo and lower not in understood:
            advice = f"; {_ADVICE[lower]}" if lower in _ADVICE else ""
            log.warning("Zoo's %s does not apply here and is ignored%s", key, advice)
    name = str(zoo.get("jobname", "serving_stream"))
    job = {
        "model": zoo.get("modelpath"),
        "checkpoint": f"{name}-checkpoint",
        "reply": _reply(zoo),
        **_transport(zoo, name),
    }
    if "imageresize" in zoo:
        job["preprocess"] = _image_steps(zoo["imageresize"])
    return job | {key: value for key, value in document.items() if key in our_keys}


def _is_on(value: Any) -> bool:
    return str(value).lower() == "true"


def _transport(zoo: dict[str, Any], name: str) -> dict[str, Any]:
    if "kafkaurl" in zoo:
        return {"kafka": zoo["kafkaurl"], "input_topic": name, "output_topic": f"cluster-serving_{name}"}
    address = str(zoo.get("redisurl", "localhost:6379"))
    secure = _is_on(zoo.get("redissecureenabled"))
    return {"redis": f"rediss://{address.split('://')[-1]}" if secure else address, "redis_name": name}


def _reply(zoo: dict[str, Any]) -> str:
    wanted = str(zoo.get("postprocessing", "")).replace(" ", "")
    if wanted and not re.fullmatch(r"topN\([1-9]\d*\)", wanted):
        raise ConfigError(f"Zoo's postProcessing is supported as topN(n) only, got {wanted!r}")
    return wanted or "zoo-result"


def _image_steps(size: Any) -> list[Any]:
    """These steps give the model an image as Zoo does: BGR, channels first, float32 from 0 to 255."""
    if not (match := re.fullmatch(r"\s*([1-9]\d*)\s*,\s*([1-9]\d*)\s*", str(size))):
        raise ConfigError(f'Zoo\'s imageResize must be "height,width", got {size!r}')
    resize = {"size": [int(match[1]), int(match[2])], "antialias": False}
    return [{"Resize": resize}, {"Normalize": {"scale": 1, "color": "BGR"}}]
