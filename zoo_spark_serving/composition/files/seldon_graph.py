"""A Seldon Core v1 deployment, predictor or graph as a composed model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...core.errors import ConfigError
from .. import Ensemble, Shadow, Split

_SUPPORTED = "MODEL nodes with a modelUri, AVERAGE_COMBINER and RANDOM_ABTEST"


def is_seldon(document: Any) -> bool:
    markers = {"apiVersion", "spec", "predictors", "graph", "children", "modelUri", "implementation"}
    return isinstance(document, dict) and bool(markers & set(document))


def deployment_among(documents: list[Any]) -> Any:
    """A Kubernetes manifest may have a Namespace, a Secret and so on beside it."""
    kinds = [each.get("kind") if isinstance(each, dict) else None for each in documents]
    if kinds.count("SeldonDeployment") != 1 or None in kinds:
        got = ", ".join(f"{kind or 'one without a kind'!s:.40}" for kind in kinds[:20])
        raise ConfigError(
            f"expected one YAML document, or one SeldonDeployment among Kubernetes resources; got {got}"
        )
    return documents[kinds.index("SeldonDeployment")]


def from_seldon(document: Any, key: str | None, open_uri: Callable[[str, str, str | None], Any]) -> Any:
    """``key`` is the column that A/B nodes split on; ``open_uri`` takes a node's name, ``modelUri`` and method."""
    spec = _mapping(_mapping(document, "the graph").get("spec", document), "spec")
    graph = _Graph(key, open_uri, is_mlserver=spec.get("protocol") in ("v2", "kfserving"))
    if "predictors" in spec:
        return graph.deployment(_named(spec["predictors"], "predictors"))
    return graph.node(_mapping(spec.get("graph", spec), "graph"))


@dataclass(frozen=True)
class _Graph:
    key: str | None
    open_uri: Callable[[str, str, str | None], Any]
    is_mlserver: bool

    def deployment(self, predictors: dict[str, dict[str, Any]]) -> Any:
        models = {
            name: self.node(_mapping(p.get("graph"), f"the graph of {name!r}"))
            for name, p in predictors.items()
        }
        shadows = [models.pop(name) for name, predictor in predictors.items() if predictor.get("shadow")]
        if not models or len(shadows) > 1:
            raise ConfigError("Seldon: expected one or more predictors, and at most one shadow beside them")
        main = next(iter(models.values()))
        if len(models) > 1:
            traffic = {name: predictors[name].get("traffic", 0) for name in models}
            main = Split(models, traffic, key=self.key, salt="traffic")
        return Shadow(main, shadows[0]) if shadows else main

    def node(self, node: dict[str, Any]) -> Any:
        name, implementation = str(node.get("name", "")), node.get("implementation")
        children = _named(node.get("children") or [], f"the children of {name!r}")
        parameters = {
            k: p.get("value") for k, p in _named(node.get("parameters") or [], "parameters").items()
        }
        if implementation == "AVERAGE_COMBINER":
            if not children:
                raise ConfigError(
                    f"Seldon node {name!r}: AVERAGE_COMBINER needs at least one child, got none"
                )
            return Ensemble({child: self.node(each) for child, each in children.items()})
        if implementation == "RANDOM_ABTEST":
            share = _ratio(name, parameters, len(children))
            members = {child: self.node(each) for child, each in children.items()}
            return Split(members, [share, 1 - share], key=self.key, salt=name)
        method = self._method_of(implementation, parameters)
        if refusal := _why_not_a_model(node, children, parameters):
            raise ConfigError(f"Seldon node {name!r} {refusal}; what loads here is {_SUPPORTED}")
        return self.open_uri(name, node["modelUri"], method)

    def _method_of(self, implementation: Any, parameters: dict[str, Any]) -> str | None:
        """What Seldon's own server calls. Its ``method`` is taken out of ``parameters``."""
        if implementation == "SKLEARN_SERVER":
            return parameters.pop("method", "predict" if self.is_mlserver else "predict_proba")
        # It loads any file as a Booster, which gives probabilities where a classifier gives labels.
        return "inplace_predict" if implementation == "XGBOOST_SERVER" and not self.is_mlserver else None


def _why_not_a_model(
    node: dict[str, Any], children: dict[str, Any], parameters: dict[str, Any]
) -> str | None:
    if (kind := node.get("type", "MODEL")) != "MODEL":
        return f"is a {kind}" + (f" ({node['implementation']})" if node.get("implementation") else "")
    if not isinstance(node.get("modelUri"), str):
        return f"({node.get('implementation', 'a container')}) has no modelUri"
    if children:
        return f"passes its output on to {list(children)}"
    # They tell Seldon's server what to call, so without them the answer could differ.
    return f"has the parameters {list(parameters)}, which would be ignored" if parameters else None


def _ratio(name: str, parameters: dict[str, Any], children: int) -> float:
    if children != 2:
        raise ConfigError(f"Seldon node {name!r}: RANDOM_ABTEST needs two children, got {children}")
    value = parameters.get("ratioA", 0.5)
    try:
        if 0 <= float(value) <= 1:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"Seldon node {name!r}: ratioA must be from 0 to 1, got {value!r}")


def _mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"Seldon: expected {what} to be a mapping, got {type(value).__name__}")
    return value


def _named(entries: Any, what: str) -> dict[str, dict[str, Any]]:
    if not isinstance(entries, list):
        raise ConfigError(f"Seldon: expected {what} to be a list, got {type(entries).__name__}")
    named = {
        str(_mapping(entry, f"each of {what}").get("name", at)): entry for at, entry in enumerate(entries)
    }
    if len(named) != len(entries):
        raise ConfigError(f"Seldon: two of {what} have the same name")
    return named
