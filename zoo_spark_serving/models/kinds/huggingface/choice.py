"""Decides what a Hugging Face model is: which task it has, and whether it must run inside its library.

This file reads only JSON files and class names. So it needs neither torch nor the model's weights.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ....core.errors import ConfigError, did_you_mean
from ...files import inside, read_json
from ...opening import Opener
from ...options import Model

EMBEDDING, RANKING, FEATURES = "sentence-similarity", "text-ranking", "feature-extraction"
SENTENCE_CONFIG = "config_sentence_transformers.json"

_ALIASES = {
    "ner": "token-classification",
    "sentiment-analysis": "text-classification",
    "image-feature-extraction": FEATURES,
}
_SPEECH, _TEXT_TO_TEXT = "automatic-speech-recognition", "text2text-generation"
# The name of a model's class ends with its head, which is the last layer that was trained for a task.
_TASK_BY_HEAD = {
    "ForImageClassification": "image-classification",
    "ForImageClassificationWithTeacher": "image-classification",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForObjectDetection": "object-detection",
    "WhisperForConditionalGeneration": _SPEECH,
    "ForCTC": _SPEECH,
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
}
# For the task of a head: the other tasks that the user may ask of a model with that head.
_OTHER_USES = {"text-classification": ("zero-shot-classification", RANKING), FEATURES: (EMBEDDING,)}
_PIPELINE_TASKS = sorted({*_TASK_BY_HEAD.values(), "zero-shot-classification"})
_ALL_TASKS = sorted([*_PIPELINE_TASKS, _TEXT_TO_TEXT, RANKING, EMBEDDING, FEATURES])


def optional_json(path: Path) -> Any:
    return read_json(path) if path.is_file() else {}


def sentence_modules(folder: Path) -> list[dict[str, Any]]:
    """Returns the parts that sentence-transformers lists in modules.json: a Transformer, often Pooling, and so on."""
    return optional_json(folder / "modules.json") or []


def is_timm(config: Any) -> bool:
    return isinstance(config, dict) and "pretrained_cfg" in config and "architecture" in config


def is_t5(config: dict[str, Any]) -> bool:
    """T5 is the one family of encoder-decoder models whose encoder alone is used for embeddings."""
    return config.get("model_type") in ("t5", "mt5", "umt5")


def is_model_folder(path: Path, opener: Opener) -> bool:
    config = optional_json(path / "config.json")  # Many tools use this name, so we look inside.
    if (isinstance(config, dict) and "model_type" in config) or (path / "modules.json").is_file():
        return True
    # We claim adapters and diffusers pipelines only to refuse them with advice.
    is_refused = any((path / name).is_file() for name in ("adapter_config.json", "model_index.json"))
    # If such a folder also holds an exported model, such as an ONNX file, then that file is opened instead.
    return (is_timm(config) or is_refused) and not opener.model_files(path)


def needs_library(folder: Path, task: str, options: Model) -> bool:
    """Whether the model must be called through its library, because our own torch module could not match it."""
    config = optional_json(folder / SENTENCE_CONFIG)
    if (config.get("prompts") or {}).get(config.get("default_prompt_name")):
        if task not in (EMBEDDING, RANKING):
            raise ConfigError(
                f'it puts a default prompt before every text; pass zs.Model(..., task="{RANKING}")'
            )
        return True
    if options.params or options.method:
        return task != FEATURES  # That task only ever runs as a module.
    if task == EMBEDDING:
        return len(sentence_modules(folder)) < 2  # Without a Pooling module, the library chooses the pooling.
    return task not in (FEATURES, "text-classification", "image-classification")


def task_of_object(model: Any, options: Model) -> str | None:
    """The task of a live pipeline or sentence-transformers model. It is None for any other object."""
    kind = type(model)
    classes = {(each.__module__.partition(".")[0], each.__name__) for each in kind.__mro__}
    asked = _ALIASES.get(options.task or "", options.task)
    if ("transformers", "Pipeline") in classes:
        task = _task_of_pipeline(kind)
    elif options.method == "forward":  # The user wants the object to run as a plain torch module.
        return None
    elif ("sentence_transformers", "SentenceTransformer") in classes:
        task, asked = EMBEDDING, EMBEDDING if asked == FEATURES else asked
    elif ("sentence_transformers", "CrossEncoder") in classes:
        task = RANKING
    else:
        return None
    if asked not in (None, task):
        raise ConfigError(f"task={options.task!r} was asked for, but a {kind.__name__}'s is {task!r}")
    return task


def _task_of_pipeline(kind: type) -> str:
    """Returns the task of a pipeline class. A user's subclass is refused, since it may take and return anything."""
    for task in _PIPELINE_TASKS:
        name = task.title().replace("-", "") + "Pipeline"  # For example, ObjectDetectionPipeline.
        if kind.__name__ == name and kind.__module__.startswith("transformers."):
            return task
    raise ConfigError(
        f"the model is a {kind.__name__}, and the pipelines that open are those for {', '.join(_PIPELINE_TASKS)}. "
        "Pass a function that calls it: zs.Scorer(lambda texts: pipeline(list(texts)), "
        "inputs={'text': zs.TensorSpec('string')})"
    )


def task_of_folder(folder: Path, asked: str | None) -> str:
    """Returns the task for which to open the model in this folder. ``asked`` is the user's ``task=``."""
    modules = sentence_modules(folder)
    if len(modules) > 1:
        if asked not in (None, EMBEDDING, FEATURES):
            raise ConfigError(f"it makes sentence embeddings, and cannot do {asked}; leave task= out")
        return EMBEDDING
    encoder = inside(folder, modules[0].get("path", "")) if modules else folder
    if (encoder / "config.json").is_file():
        return _chosen_task(read_json(encoder / "config.json"), _ALIASES.get(asked or "", asked))
    if (folder / "adapter_config.json").is_file():
        what = "an adapter alone; merge it into its base model and save that"
    elif (folder / "model_index.json").is_file():
        what = "a diffusers pipeline; load it with diffusers and pass a function that calls it"
    else:
        what = "not a transformers or timm model; download its ONNX or torch file and pass that"
    raise ConfigError(f"it has no config.json, so it is {what}")


def _chosen_task(config: dict[str, Any], asked: str | None) -> str:
    """Returns the task that was ``asked`` for, or by default the task of the model's head.

    The user may choose only among the uses of the model's own head.
    The weights might load into another head too, if their shapes happened to match, and would then give nonsense.
    """
    if asked not in (None, *_ALL_TASKS):
        raise ConfigError(f"task={asked!r} is not one that opens; {did_you_mean(asked, _ALL_TASKS)}")
    architecture = (config.get("architectures") or ["Model"])[0]
    own = _task_of_head(architecture, config)
    if own is None and architecture.endswith(("ForMaskedLM", "ForPreTraining")):
        if asked in (FEATURES, EMBEDDING):
            return asked
        advice = (
            f'for its hidden states pass zs.Model(..., task="{FEATURES}"), or for their mean "{EMBEDDING}"'
        )
        raise ConfigError(f"it is a {architecture}, which has no task here; {advice}")
    if own is None:
        raise ConfigError(
            f"it is a {architecture}, which has no task here; load it with transformers and pass a function that "
            "calls it, or the module with preprocess=processing.Tokenize(tokenizer)"
        )
    if is_timm(config) and asked in (FEATURES, EMBEDDING):
        return FEATURES
    if asked is None or (own, asked) == (_TEXT_TO_TEXT, "text-generation"):
        return own
    if asked not in (uses := (own, *_OTHER_USES.get(own, ()))):
        raise ConfigError(f"it is a {architecture}, which cannot do {asked}; its tasks are {', '.join(uses)}")
    return asked


def _task_of_head(architecture: str, config: dict[str, Any]) -> str | None:
    if is_timm(config):
        # A model that was trained without labels, such as DINOv2, has no classifier.
        return FEATURES if config.get("num_classes") == 0 else "image-classification"
    has_submodels = bool({"text_config", "vision_config", "encoder"} & config.keys())
    takes_audio = bool({"num_mel_bins", "input_feat_per_channel"} & config.keys())
    generates = architecture.endswith(("ForConditionalGeneration", "WithLMHeadModel", "MTModel"))
    if (
        generates
        and (config.get("is_encoder_decoder") or is_t5(config))
        and not (has_submodels or takes_audio)
    ):
        return _TEXT_TO_TEXT
    for head, task in _TASK_BY_HEAD.items():
        if architecture.endswith(head):
            return task
    has_no_head = architecture.endswith("Model") and not architecture.endswith("HeadModel")
    needs_second_input = (config.get("is_encoder_decoder") and not is_t5(config)) or "text_config" in config
    return FEATURES if has_no_head and not needs_second_input else None
