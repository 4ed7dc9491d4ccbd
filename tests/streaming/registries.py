"""Schema registries on loopback, and messages that Confluent's own serializers wrote."""

import base64
import contextlib
import http.server
import json
import re
import subprocess
import tarfile
import tempfile
import threading
import urllib.parse
import urllib.request
from pathlib import Path

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    message_factory,
    text_format,
    timestamp_pb2,
    wrappers_pb2,
)

from tests.streaming.harness import get, wait_for
from zoo_spark_serving.spark.java import find_java
from zoo_spark_serving.storage.local_folders import cache_folder
from zoo_spark_serving.streaming.kafka.broker import free_port

APICURIO = "io.apicurio:apicurio-registry-app:3.0.9:tar.gz:all"
"""Later ones need Java 21."""


class LoopbackRegistry(http.server.ThreadingHTTPServer):
    """The part of Confluent's REST API that its serializers and the package use. It can be made to fail."""

    def __init__(self, login=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.login = f"http://127.0.0.1:{self.server_port}", login
        self.schemas, self.subjects, self.asked, self.failing_with = [], {}, [], None
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    @property
    def url_with_login(self):
        return self.url.replace("//", f"//{self.login}@") if self.login else self.url

    def close(self):
        self.shutdown()
        self.server_close()

    def answer(self, path, schema):
        if found := re.fullmatch(r"/schemas/ids/(\d+)", path):
            self.asked.append(id := int(found[1]))
            return (
                (200, self.schemas[id - 1]) if 0 < id <= len(self.schemas) else (404, {"error_code": 40403})
            )
        if not (found := re.fullmatch(r"/subjects/([^/]+)(/versions/?(\d*))?", path)):
            return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}
        subject = urllib.parse.unquote(found[1])
        versions = self.subjects.setdefault(subject, [])
        schema = schema or versions[int(found[3]) - 1]
        for known in (self.schemas, versions):
            known += [schema] * (schema not in known)
        place = {
            "subject": subject,
            "id": self.schemas.index(schema) + 1,
            "version": versions.index(schema) + 1,
        }
        return 200, schema | place


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        registry, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if registry.failing_with:
            status, answer = registry.failing_with, {"error_code": 50003, "message": "try later"}
        elif registry.login and login != registry.login:
            status, answer = 401, {"error_code": 401, "message": f"Unauthorized: {login}"}
        else:
            status, answer = registry.answer(self.path.partition("?")[0], body and json.loads(body))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def apicurio(log):
    """A real registry, which keeps its schemas in memory. Gives the URL of its Confluent API."""
    home, port = cache_folder() / "test-apicurio-3.0.9", free_port()
    if not home.exists():
        home.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home.parent) as work:
            # Later versions of the plug-in ask for a parent POM that is missing.
            goal = "org.apache.maven.plugins:maven-dependency-plugin:2.8:copy"
            subprocess.run(
                ["mvn", "-q", "-B", goal, f"-Dartifact={APICURIO}", f"-DoutputDirectory={work}"],
                check=True,
                cwd=work,
            )
            with tarfile.open(next(Path(work).glob("*.tar.gz"))) as files:
                files.extractall(Path(work, "app"), filter="data")
            Path(work, "app").rename(home)
    places = {"http": port, "management": free_port()}
    settings = [
        f"-Dquarkus.{name}.{each}" for name, at in places.items() for each in ("host=127.0.0.1", f"port={at}")
    ]
    command = [
        find_java(),
        "-XX:TieredStopAtLevel=1",
        *settings,
        "-jar",
        str(next(home.glob("*-runner.jar"))),
    ]
    url = f"http://127.0.0.1:{port}/apis/ccompat/v7"
    with (
        log.open("wb") as output,
        subprocess.Popen(command, stdout=output, stderr=output, cwd=log.parent) as process,
    ):
        try:
            wait_for(
                lambda: process.poll() is not None or get(f"{url}/subjects")[0] == 200,
                "Apicurio",
                log.read_text,
            )
            assert process.poll() is None, log.read_text()
            yield url
        finally:
            process.kill()


def record(name, **fields):
    """An Avro schema."""
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": n, "type": type} for n, type in fields.items()],
    }


def _framing(serializer, topic):
    return lambda event: serializer(event, SerializationContext(topic, MessageField.VALUE))


_BY_TOPIC = {"subject.name.strategy.type": "TOPIC"}


def avro(url, schema, topic="events"):
    schema = json.dumps(schema) if isinstance(schema, dict) else schema
    return _framing(AvroSerializer(SchemaRegistryClient({"url": url}), schema, conf=dict(_BY_TOPIC)), topic)


def json_schema(url, topic="events"):
    schema = json.dumps(
        {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Event", "type": "object"}
    )
    return _framing(JSONSerializer(schema, SchemaRegistryClient({"url": url}), conf=dict(_BY_TOPIC)), topic)


def protobuf(url, kind, topic="events"):
    return _framing(ProtobufSerializer(kind, SchemaRegistryClient({"url": url}), dict(_BY_TOPIC)), topic)


_USER_PROTO = """
name: "shop/user.proto" package: "shop" syntax: "proto3"
message_type { name: "User" field { name: "age" number: 1 type: TYPE_INT64 label: LABEL_OPTIONAL } }
"""
_ORDER_PROTO = """
name: "shop/order.proto" package: "shop" syntax: "proto3"
dependency: ["shop/user.proto", "google/protobuf/timestamp.proto", "google/protobuf/wrappers.proto"]
enum_type { name: "Tier" value { name: "FREE" number: 0 } value { name: "GOLD" number: 1 } }
message_type { name: "Unrelated" field { name: "amount" number: 2 type: TYPE_FIXED64 label: LABEL_OPTIONAL } }
message_type { name: "Events" nested_type {
  name: "Order"
  field { name: "id" number: 1 type: TYPE_STRING label: LABEL_OPTIONAL }
  field { name: "amount" number: 2 type: TYPE_DOUBLE label: LABEL_OPTIONAL }
  field { name: "user" number: 3 type: TYPE_MESSAGE type_name: ".shop.User" label: LABEL_OPTIONAL }
  field { name: "tier" number: 4 type: TYPE_ENUM type_name: ".shop.Tier" label: LABEL_OPTIONAL }
  field { name: "at" number: 5 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" label: LABEL_OPTIONAL }
  field { name: "tip" number: 6 type: TYPE_MESSAGE type_name: ".google.protobuf.DoubleValue" label: LABEL_OPTIONAL }
  field { name: "sizes" number: 7 type: TYPE_INT32 label: LABEL_REPEATED }
} }
"""


def order_class():
    """A nested type that is not its file's first, and whose file imports another."""
    pool = descriptor_pool.DescriptorPool()
    for module in (timestamp_pb2, wrappers_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    for text in (_USER_PROTO, _ORDER_PROTO):
        pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("shop.Events.Order"))
