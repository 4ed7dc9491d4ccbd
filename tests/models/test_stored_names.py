"""Stored pickles name our classes where they were when the pickle was written."""

import importlib

from zoo_spark_serving.codecs.formats.plain import PlainJsonCodec
from zoo_spark_serving.models import pickling
from zoo_spark_serving.models.pickling import stored_names


def test_a_class_is_found_under_its_released_name():
    assert pickling.loads(b"czoo_spark_serving.codecs.plain_json\nPlainJsonCodec\n.") is PlainJsonCodec


def test_every_new_name_exists():
    for name in stored_names._TODAY.values():
        assert importlib.import_module(name).__name__ == name
    for module, name in stored_names._RENAMED.values():
        assert callable(getattr(importlib.import_module(module), name))
