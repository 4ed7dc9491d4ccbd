"""The tasks that a ``transformers`` pipeline answers: what a row holds, how rows share a call, and the result."""

from .base import PipelineTask
from .generation import TextGeneration, TextToText
from .labels import Detection, Entities, ImageLabels, TextLabels, ZeroShot
from .speech import Speech

TASKS: dict[str, type[PipelineTask]] = {
    task.name: task
    for task in (Entities, ZeroShot, TextLabels, ImageLabels, Detection, TextGeneration, TextToText, Speech)
}
