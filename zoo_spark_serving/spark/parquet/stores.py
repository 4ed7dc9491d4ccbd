"""The places where pyarrow can open the very files that Spark listed: a mounted disk, or S3."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs as arrow_fs
from pyspark.sql import SparkSession

from ...storage.hadoop import HadoopLocation

_S3A = "org.apache.hadoop.fs.s3a.S3AFileSystem"
_KEYS_IN_SETTINGS = {"SimpleAWSCredentialsProvider", "TemporaryAWSCredentialsProvider"}
_ANONYMOUS = "AnonymousAWSCredentialsProvider"
_AMBIENT = re.compile(
    r"(EnvironmentVariable|IAMInstance|InstanceProfile|Container|WebIdentityToken(File)?|Default)"
    r"CredentialsProvider|DefaultAWSCredentialsProviderChain"
)
"""Providers whose credentials the AWS SDK in pyarrow finds by itself."""
_ONLY_HADOOP_HAS = ("proxy.host", "delegation.token.binding", "accesspoint.arn", "custom.signers")


class NeedsSpark(Exception):
    """Only Spark's own reader is sure to get these files right. The message says why."""


@dataclass(frozen=True)
class Store:
    filesystem: Any = field(default_factory=arrow_fs.LocalFileSystem, repr=False)
    read_bytes: int = 2**20

    def open(self, path: str) -> pq.ParquetFile:
        return pq.ParquetFile(
            path,
            filesystem=self.filesystem,
            buffer_size=self.read_bytes,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",
        )

    def stamp(self, path: str) -> tuple[int, int] | str:
        """The file's size and the second of its last change, or why they cannot be had."""
        try:
            info = self.filesystem.get_file_info(path)
        except (OSError, pa.ArrowException) as error:
            return str(error)
        return (info.size, info.mtime_ns // 10**9) if info.is_file else "it is not there"


def path_of(uri: str) -> str:
    """As pyarrow names the file: with its bucket, and without any password."""
    parts = urlsplit(uri)
    return ("" if parts.scheme == "file" else parts.netloc.rpartition("@")[2]) + unquote(parts.path)


def store_of(spark: SparkSession, uris: Sequence[str]) -> Store:
    """``uris`` come from one path, and so share a filesystem."""
    if not uris or (scheme := urlsplit(uris[0]).scheme) == "file":
        return Store()
    first = HadoopLocation(spark, spark._jvm.java.net.URI(uris[0]))
    hadoop = first.filesystem
    # Not by scheme: a vendor's s3:// may have access rules of its own. HDFS would need a JVM in every worker.
    if hadoop.getClass().getName() != _S3A:
        raise NeedsSpark(f"the files are on {scheme}://, and only file:// and s3a:// can be read directly")
    settings = hadoop.getConf()  # with the bucket's own settings applied

    def setting(name: str) -> str:
        value = settings.getPassword(f"fs.s3a.{name}")  # which also looks in credential stores
        return "" if value is None else "".join(value).strip()

    store = Store(_s3(s3_arguments(setting), first.path.toUri().getHost()), read_bytes=8 * 2**20)
    size, milliseconds = first.fingerprint()
    _check_same_file(spark, store, path_of(uris[0]), (size, milliseconds // 1000))
    return store


def s3_arguments(setting: Callable[[str], str]) -> dict[str, Any]:
    """``S3FileSystem``'s arguments from the ``fs.s3a`` settings, each of which is "" where unset."""
    for name in _ONLY_HADOOP_HAS:
        if setting(name):
            raise NeedsSpark(f"fs.s3a.{name} is set")
    encryption = setting("encryption.algorithm") or setting("server-side-encryption-algorithm")
    if encryption.upper() == "SSE-C" or encryption.upper().startswith("CSE"):
        raise NeedsSpark(f"the files are encrypted with {encryption}, whose keys are Hadoop's")
    return {**_endpoint(setting), **_credentials(setting)}


def _endpoint(setting: Callable[[str], str]) -> dict[str, Any]:
    scheme, _, host = setting("endpoint").rstrip("/").rpartition("://")
    scheme = scheme or ("http" if setting("connection.ssl.enabled").lower() == "false" else "https")
    region = setting("endpoint.region")
    if host in ("", "s3.amazonaws.com"):
        return {"scheme": scheme, "region": region}
    in_name = re.search(r"[a-z]{2}(-[a-z]+)+-\d(?=\.(vpce\.)?amazonaws\.com)", host)
    return {
        "scheme": scheme,
        "region": region or (in_name[0] if in_name else "us-east-1"),
        "endpoint_override": host,
        "force_virtual_addressing": setting("path.style.access").lower() != "true",
    }


def _credentials(setting: Callable[[str], str]) -> dict[str, Any]:
    """Hadoop takes the first provider that has any."""
    providers = re.findall(r"(\w+)\s*(?:,|$)", setting("aws.credentials.provider")) or [*_KEYS_IN_SETTINGS]
    keys = {"access_key": setting("access.key"), "secret_key": setting("secret.key")}
    for provider in providers:
        if provider in _KEYS_IN_SETTINGS:
            if all(keys.values()):
                return {**keys, "session_token": setting("session.token") or None}
        elif provider == _ANONYMOUS:
            return {"anonymous": True}
        elif _AMBIENT.fullmatch(provider):
            break
        else:
            raise NeedsSpark(f"the credentials come from {provider}, which only Hadoop can run")
    return {}


def _s3(arguments: dict[str, Any], bucket: str) -> Any:
    try:
        region = arguments["region"] or arrow_fs.resolve_s3_region(bucket)
        return arrow_fs.S3FileSystem(**{**arguments, "region": region})
    except (ImportError, OSError, ValueError, pa.ArrowException) as error:
        raise NeedsSpark(f"pyarrow cannot reach the bucket {bucket!r}: {error}") from None


def _check_same_file(spark: SparkSession, store: Store, path: str, expected: tuple[int, int]) -> None:
    """An executor may have other rights than the driver, and another store may have a bucket of this name."""

    def on_an_executor(path: str) -> tuple[int, int] | str:
        return spark.sparkContext.parallelize([path], 1).map(store.stamp).collect()[0]

    for where, look in (("the driver", store.stamp), ("an executor", on_an_executor)):
        if (stamp := look(path)) != expected:
            reason = stamp if isinstance(stamp, str) else "its size or time differs from what Spark sees"
            raise NeedsSpark(f"pyarrow on {where} cannot use {path}: {reason}")
