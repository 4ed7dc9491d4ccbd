"""The options that ``score`` and ``stream`` share for their model, and how they become a Scorer."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from ..core.errors import ConfigError, concerning, reraised
from .endpoint_options import EndpointOptions, endpoint_of, with_overrides
from .options import (
    Checked,
    Count,
    InFolder,
    Number,
    Pairs,
    PathOrUri,
    Switch,
    Text,
    Yaml,
    location,
    names,
    option,
    text,
)

if TYPE_CHECKING:
    from ..models.options import Model
    from ..scorer import Scorer


def _isolation(value: Any) -> bool | str:
    choices: dict[str, bool | str] = {"true": True, "false": False, "auto": "auto"}
    if str(value).lower() not in choices:
        raise ValueError("expected true, false or auto")
    return choices[str(value).lower()]


def _template(value: Any) -> str:
    if isinstance(value, dict):
        raise ValueError("expected text; in YAML, a text that starts with a brace needs quotes")
    return text(value)


def _output_type(value: Any) -> str | list[str]:
    """Accepts DDL, or labels as a list, as ``[a, b c]`` or as ``a,b``. No DDL has either of those forms."""
    if isinstance(value, list):
        if not all(isinstance(label, str) for label in value):
            raise ValueError("expected labels as text; in YAML, those such as yes, no and 1 need quotes")
        return value
    if (given := text(value).strip()).startswith("["):
        import yaml

        try:
            return _output_type(yaml.load(given, yaml.BaseLoader))  # This loader leaves yes and 01 as text.
        except yaml.YAMLError:
            raise ValueError("expected a list of labels, such as [billing, bug report]") from None
    return names(given) if re.fullmatch(r"[\w-]+(\s*,\s*[\w-]+)+", given) else given


_Model = Annotated[
    Any, Checked(lambda value: value if isinstance(value, dict) else location(value), is_path=True)
]
_OF_THE_MODEL = (
    "method", "params", "task", "takes", "prompt", "system", "output_type", "long_text", "costly", "deterministic",
    "probabilities", "explain",
)  # fmt: skip
"""These options are arguments of ``zs.Model``."""
_PASSED_AS_GIVEN = (
    "example", "format", "batch_size", "device", "engine", "precision", "on_error", "max_error_rate",
    "allowed_root", "trust", "timeout", "isolate", "tolerance",
)  # fmt: skip
"""These options are arguments of ``Scorer``, and need no conversion."""


@dataclass(frozen=True)
class ModelOptions(EndpointOptions):
    model: _Model = option(
        "a model file or folder, hf://owner/name, or with --endpoint a name on that server",
        required=True,
        is_secret=True,
        is_a_name_with="endpoint",
    )
    prompt: Annotated[str, Checked(_template)] | None = option(
        "a template over columns or fields, as in '{subject}: {body}'", metavar="TEMPLATE"
    )
    system: Text | None = option("the system message, for a chat model", metavar="TEXT")
    method: Text | None = option("what to call, such as predict_proba or encode")
    params: Yaml = option("keyword arguments of every call, as in '{max_new_tokens: 20}'")
    task: Text | None = option("the Hugging Face task, where the model does not show it")
    takes: Literal["auto", "table"] | None = option("table gives a saved function a pandas DataFrame")
    output_type: Annotated[Any, Checked(_output_type)] = option(
        "Spark DDL for one row's prediction, or labels to choose from, as in '[billing, bug report]'",
        metavar="DDL|LABELS",
    )
    long_text: Literal["error", "cut", "chunk"] | None = option(
        "what becomes of a text past the model's limit"
    )
    costly: Switch = option("calls cost money: make no trial calls, and send no row twice", False)
    deterministic: Switch = option("the model gives a row the same answer anywhere, which is checked", True)
    probabilities: Switch = option("give a classifier's label and each class's probability by name", False)
    explain: Count | None = option("add the column reasons, with a row's N weightiest columns", metavar="N")
    background: PathOrUri | None = option(
        "a CSV or Parquet file of up to 100 typical rows, which --explain compares each row with",
        metavar="FILE",
    )
    inputs: Yaml = option("the signature, as in '{x: {dtype: float32, shape: [64]}}'")
    example: Yaml = option("one instance as a row holds it, as in '[0.5, 1.0]'")
    format: Text | None = option("the wire format of the payloads; detected unless given")
    preprocess: Yaml = option("steps before the model, as in '[{Resize: {size: 256}}, Normalize]'")
    postprocess: Yaml = option("steps after it, as in '[Softmax, {TopK: {k: 3}}]'")
    batch_size: Count | Literal["auto"] | None = option("instances per model call, or auto", metavar="N")
    device: Text | None = option("auto, cpu or cuda")
    engine: Text | None = option("torch, onnx, openvino or auto")
    precision: Text | None = option("a lower precision to run in: int8, bf16 or fp16")
    tolerance: Number | None = option(
        "allow any engine and precision whose outputs stay within this relative error",
        metavar="SHARE",
    )
    on_error: Literal["record", "fail"] | None = option(
        "record a bad row (the default), or fail at the first"
    )
    max_error_rate: Number | None = option(
        "stop once more than this share of rows has failed", metavar="SHARE"
    )
    timeout: Number | None = option("seconds that one row may take", metavar="SECONDS")
    isolate: Annotated[Any, Checked(_isolation)] = option(
        "run the model in a supervised process, where a crash costs one row; auto unless given",
        metavar="true|false|auto",
        nargs="?",
        const="true",
    )
    limits: Pairs = option("max_payload_bytes, max_nesting or max_elements of one row")
    allowed_root: PathOrUri | None = option("let rows name files, under this folder only", metavar="DIR")
    trust: Switch = option("let the model run the code and pickles that it comes with", False)


def build_scorer(job: ModelOptions) -> "Scorer":
    from ..composition.spec_files import from_spec
    from ..scorer import Scorer

    if job.endpoint is not None:
        model = with_model_options(endpoint_of(job, job.model), job)
    else:
        source = job.model
        source = from_spec(*source, job.trust, is_users_own=True) if isinstance(source, InFolder) else source
        model = with_overrides(with_model_options(source, job), job, job.trust)
    return Scorer(model, **scorer_options(job))


def with_model_options(source: Any, job: ModelOptions) -> "Model":
    from ..models.options import Model

    options = {name: value for name in _OF_THE_MODEL if (value := getattr(job, name)) is not None}
    return Model(source, **options, background=job.background and _read_background(job.background))


def _read_background(path: str) -> Any:
    import pandas as pd

    from ..core.errors import without_secrets
    from ..models.opening import fetch
    from ..storage.remote import scheme_of

    with reraised(ConfigError, f"background: cannot read {without_secrets(path)}", unless=ConfigError):
        local = path if scheme_of(path) is None else str(fetch(path))
        if local.lower().endswith(".csv"):  # The cells stay texts until the rows show each column's type.
            return pd.read_csv(local, dtype=str, keep_default_na=False, na_values=[""])
        return pd.read_parquet(local)


def scorer_options(job: ModelOptions) -> dict[str, Any]:
    """The keywords for ``Scorer``. Only options that were given are passed, so a model folder's settings hold."""
    from ..core.config import check_arguments, parse_yaml
    from ..core.tensors import Limits, TensorSpec
    from ..processing.saving import steps_from_spec
    from ..scoring.plan import Settings

    # This refuses a wrong timeout before Spark starts.
    Settings(timeout=job.timeout, isolate="auto" if job.isolate is None else job.isolate)
    options = {name: value for name in _PASSED_AS_GIVEN if (value := getattr(job, name)) is not None}
    if job.inputs is not None:
        if not isinstance(job.inputs, dict) or not all(
            isinstance(spec, dict) for spec in job.inputs.values()
        ):
            raise ConfigError(
                f"inputs: expected {{NAME: {{dtype: float32, shape: [64]}}}}, got {job.inputs!r}"
            )
        for name, spec in job.inputs.items():
            check_arguments(TensorSpec, spec, f"inputs.{name}")
        options["inputs"] = {str(name): TensorSpec(**spec) for name, spec in job.inputs.items()}
    if job.limits:
        check_arguments(Limits, job.limits, "limits")
        options["limits"] = Limits(
            **{key: parse_yaml(value, f"limits.{key}") for key, value in job.limits.items()}
        )
    for stage in ("preprocess", "postprocess"):
        if (specs := getattr(job, stage)) is not None:
            with concerning(stage):
                options[stage] = steps_from_spec(specs)
    return options
