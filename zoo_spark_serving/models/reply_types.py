"""What ``output_type`` means for a model that writes text: the JSON Schema to ask for, and the check of its reply.

The user gives Spark DDL, a list of labels or a pydantic class. Each becomes a type that pydantic can validate, so
there is one check. The reply is always checked, since a server may ignore the schema.
"""

from __future__ import annotations

import datetime
import enum
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa

from ..core.columns.ddl import ddl_of, parse_ddl
from ..core.errors import ConfigError, InputError, describe

ANSWER = "answer"
"""OpenAI's schemas must have an object at the root. Any other type is asked for as this field of an object."""
_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_TIMES = {"date": pa.date32(), "date-time": pa.timestamp("us", "UTC")}
_EXAMPLES = {
    "string": "an example", "integer": 1, "number": 1.0, "boolean": True, "date": "2020-01-01",
    "date-time": "2020-01-01T00:00:00Z",
}  # fmt: skip
_NOT_IN_A_STRICT_SCHEMA = ("default", "title")


def checked_output_type(given: Any) -> str | list[str] | type:
    """Returns ``zs.Model``'s argument as DDL, a list of labels or a pydantic class, or raises ``ConfigError``."""
    if hasattr(given, "simpleString") and not isinstance(given, type):  # It is one of pyspark's DataTypes.
        given = given.simpleString()
    if isinstance(given, type) and issubclass(given, enum.Enum):
        given = [member.value for member in given]
    if hasattr(given, "tolist"):  # The labels may come from NumPy or pandas, as from unique().
        given = given.tolist()
    if isinstance(given, str) and given:
        parse_ddl(given)
        return given
    if isinstance(given, list | tuple):
        if len(set(map(str, given))) < max(len(given), 2) or not all(isinstance(x, str) and x for x in given):
            raise ConfigError(f"expected two or more different labels, each a string, got {given!r:.200}")
        return list(map(str, given))
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        return given
    raise ConfigError(f"expected Spark DDL, a list of labels or a pydantic class, got {given!r:.200}")


@dataclass(frozen=True)
class ReplyType:
    declared: Any
    """What ``checked_output_type`` returned."""
    is_provisional: bool = field(default=False, compare=False)
    """True for DDL until the Scorer is made. If that has a ``postprocess``, the DDL is for what the step returns."""

    def __getstate__(self) -> dict[str, Any]:
        return {"declared": self.declared}

    @property
    def is_free_text(self) -> bool:
        return isinstance(self.declared, str) and self.arrow == pa.string()

    @cached_property
    def arrow(self) -> pa.DataType:
        if isinstance(self.declared, str):
            return parse_ddl(self.declared)
        return _arrow_type(self._written_schema, "output_type")

    @cached_property
    def example(self) -> Any:
        """A made-up value of the type ``arrow``. It stands in for a reply that a trial call does not wait for."""
        return _as_cell(_example(self._written_schema), self.arrow)

    @cached_property
    def _written_schema(self) -> dict[str, Any]:
        """The schema of a value that has been validated. A class may rename, convert or add fields on the way."""
        written = self._adapter.json_schema(mode="serialization", by_alias=False)
        return _inlined(written, written.get("$defs", {}))

    @property
    def ddl(self) -> str:
        return self.declared if isinstance(self.declared, str) else ddl_of(self.arrow)

    @cached_property
    def value_schema(self) -> dict[str, Any]:
        """The JSON Schema of one prediction. Each object in it requires all its fields, and allows no others."""
        schema = self._adapter.json_schema()
        return _strict(_inlined(schema, schema.get("$defs", {})))

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The schema to give to a server. It has an object at its root."""
        if "properties" in self.value_schema:
            return self.value_schema
        return _strict({"type": "object", "properties": {ANSWER: self.value_schema}})

    @property
    def is_strict(self) -> bool:
        """Whether OpenAI can enforce the schema. It cannot if there is a map, whose keys are not known."""
        return "map<" not in ddl_of(self.arrow)

    def read(self, text: str, bare: bool = False) -> Any:
        """The prediction in a reply, as a value of the type ``arrow``. Raises ``InputError`` if there is none.

        A model that was not held to the schema may put its JSON in a Markdown fence, or leave out the object around
        a lone value. Such a reply is accepted, since it leaves no doubt. ``bare`` says that the model was held
        to ``value_schema``, so that there is no such object.
        """
        import pydantic

        if self.is_free_text:
            return text
        content = text.strip()
        content = fenced[1] if (fenced := _FENCED.fullmatch(content)) else content
        try:
            value = self._adapter.validate_json(content if bare else self._unwrapped(content), strict=True)
            return _as_cell(self._adapter.dump_python(value, mode="json"), self.arrow)
        except pydantic.ValidationError as invalid:
            first = invalid.errors()[0]
            problem = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
            problem = f"expected one of {self.declared}" if isinstance(self.declared, list) else problem
        except Exception as error:  # The validators of the user's class may raise anything.
            problem = describe(error)
        raise InputError(f"the reply does not fit output_type ({problem:.200}): {text}")

    def _unwrapped(self, content: str) -> str:
        if self.schema is self.value_schema:
            return content
        if isinstance(self.declared, list) and content in self.declared:
            return json.dumps(content)
        if content.startswith("{"):
            whole = json.loads(content)
            return json.dumps(whole[ANSWER]) if list(whole) == [ANSWER] else content
        return content

    @cached_property
    def _adapter(self) -> Any:
        import pydantic

        if isinstance(self.declared, str):
            return pydantic.TypeAdapter(_python_type(self.arrow))
        kind: Any = Literal[tuple(self.declared)] if isinstance(self.declared, list) else self.declared
        return pydantic.TypeAdapter(kind)


def _python_type(type: pa.DataType) -> Any:
    """The type with which pydantic validates a value of this Arrow type."""
    import pydantic
    from typing_extensions import TypedDict  # Before Python 3.12, pydantic does not take typing's own.

    if pa.types.is_struct(type):
        record: Any = TypedDict("Reply", {each.name: _python_type(each.type) for each in type})  # type: ignore[misc]
        return pydantic.with_config({"extra": "forbid"})(record)
    if pa.types.is_map(type) and type.key_type == pa.string():
        return dict[str, _python_type(type.item_type)]  # type: ignore[misc]
    if pa.types.is_list(type):
        return list[_python_type(type.value_type)]  # type: ignore[misc]
    if pa.types.is_integer(type) or pa.types.is_floating(type):
        return int if pa.types.is_integer(type) else Annotated[float, pydantic.AllowInfNan(False)]
    simple = {
        pa.string(): str,
        pa.bool_(): bool,
        _TIMES["date"]: datetime.date,
        _TIMES["date-time"]: pydantic.AwareDatetime,
    }
    if type not in simple:
        raise ConfigError(
            f"output_type: a model's reply cannot be read as {ddl_of(type)}; use string, boolean, int, bigint, "
            "double, date or timestamp, or an array, a struct or a map with string keys"
        )
    return simple[type]


def _inlined(schema: Any, definitions: dict[str, Any], within: Sequence[str] = ()) -> Any:
    """The schema with each reference replaced by its definition, since not every server follows references."""
    if isinstance(schema, list):
        return [_inlined(each, definitions, within) for each in schema]
    if not isinstance(schema, dict):
        return schema
    own = {key: _inlined(part, definitions, within) for key, part in schema.items() if key != "$defs"}
    if isinstance(own.get("allOf"), list) and len(own["allOf"]) == 1:
        return own.pop("allOf")[0] | own
    if not isinstance(own.get("$ref"), str):
        return own
    if (name := own.pop("$ref").rpartition("/")[2]) in within:
        raise ConfigError(f"output_type: {name} holds itself, which no Spark type can")
    return _inlined(definitions[name], definitions, [*within, name]) | own


def _strict(schema: dict[str, Any]) -> dict[str, Any]:
    strict = {key: part for key, part in schema.items() if key not in _NOT_IN_A_STRICT_SCHEMA}
    if "properties" in strict:
        fields = {name: _strict(part) for name, part in strict["properties"].items()}
        return strict | {"properties": fields, "required": list(fields), "additionalProperties": False}
    for key in ("items", "additionalProperties"):
        if isinstance(strict.get(key), dict):
            strict[key] = _strict(strict[key])
    return strict | ({"anyOf": list(map(_strict, strict["anyOf"]))} if "anyOf" in strict else {})


def _arrow_type(schema: dict[str, Any], path: str) -> pa.DataType:
    choices = [each for each in schema.get("anyOf", [schema]) if each.get("type") != "null"]
    if "anyOf" in schema and len(types := {_arrow_type(each, path) for each in choices}) == 1:
        return types.pop()
    if fields := schema.get("properties"):
        return pa.struct([(name, _arrow_type(part, f"{path}.{name}")) for name, part in fields.items()])
    if isinstance(values := schema.get("additionalProperties"), dict):
        return pa.map_(pa.string(), _arrow_type(values, path))
    if isinstance(items := schema.get("items"), dict):
        return pa.list_(_arrow_type(items, path))
    if schema.get("type") in _SCALARS:
        return _TIMES.get(schema.get("format", ""), _SCALARS[schema["type"]])
    raise ConfigError(
        f"{path} has no one Spark type; give it a type such as str, int, float, bool, date, a Literal, a list of one "
        "type or another class, with or without None"
    )


def _example(schema: dict[str, Any]) -> Any:
    if "anyOf" in schema:
        return _example(next(each for each in schema["anyOf"] if each.get("type") != "null"))
    if "enum" in schema or "const" in schema:
        return schema["enum"][0] if "enum" in schema else schema["const"]
    if "properties" in schema:
        return {name: _example(part) for name, part in schema["properties"].items()}
    if schema["type"] in ("object", "array"):
        return (
            [_example(schema["items"])]
            if "items" in schema
            else {"a": _example(schema["additionalProperties"])}
        )
    return _EXAMPLES.get(schema.get("format", ""), _EXAMPLES[schema["type"]])


def _as_cell(value: Any, type: pa.DataType) -> Any:
    """Turns a value from JSON into one that Arrow takes for the type, or raises if the type cannot hold it."""
    if value is None:
        return None
    if pa.types.is_struct(type):
        return {each.name: _as_cell(value.get(each.name), each.type) for each in type}
    if pa.types.is_map(type):
        return [(key, _as_cell(each, type.item_type)) for key, each in value.items()]
    if pa.types.is_list(type):
        return [_as_cell(each, type.value_type) for each in value]
    if pa.types.is_temporal(type):
        try:
            return pa.scalar(value).cast(type).as_py()
        except pa.ArrowInvalid:
            raise InputError(f"{value} has no time zone, so it could mean any moment; ask for one") from None
    if pa.types.is_integer(type) or pa.types.is_floating(type):
        bounds = (np.iinfo if pa.types.is_integer(type) else np.finfo)(type.to_pandas_dtype())
        if not int(bounds.min) <= value <= int(bounds.max):
            raise InputError(f"{ddl_of(type)} cannot hold {value}")
    return value
