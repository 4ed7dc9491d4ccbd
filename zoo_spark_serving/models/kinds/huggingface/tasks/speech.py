"""Speech to text, from the bytes of an audio file."""

from __future__ import annotations

import copy
import io
import re
import wave
from typing import Any, ClassVar

import numpy as np

from .....core.errors import ConfigError, InputError, require
from .....core.tensors import BYTES, Specs, Tensors, TensorSpec
from .base import PipelineTask, check_known, in_groups
from .generation import Generating
from .mp3 import with_true_length

# A small file can declare hours of silence, or any rate.
_MOST_SECONDS = 3600
_MOST_SAMPLES = 2**28
_HIGHEST_RATE = 384_000
_TRIAL_SECONDS = 5
_MOST_SECONDS_AT_ONCE = (
    120  # for a model that attends to a whole recording, in memory that grows with its square
)
_CUT_OFF = re.compile(r"^data : (\d+) \(should be \d+\)", re.MULTILINE)
_UNKNOWN_LENGTH = 0x7FFF0000  # A WAV file that was written to a pipe declares at least this many bytes.
_FOR_ANY_MODEL = ("chunk_length_s", "stride_length_s", "return_timestamps")
_FOR_WHISPER = (
    "language", "task", "condition_on_prev_tokens", "compression_ratio_threshold", "logprob_threshold",
    "no_speech_threshold",
)  # fmt: skip


class Speech(Generating):
    name = "automatic-speech-recognition"
    parts = ("tokenizer", "feature_extractor")
    inputs: ClassVar[Specs] = {"audio": TensorSpec(BYTES)}
    efficient_batch = 0
    known_params = (*_FOR_ANY_MODEL, *_FOR_WHISPER)
    heard = slice(None)

    def __init__(self, pipeline: Any, params: Any) -> None:
        """The library takes ``generate``'s arguments in a dict of their own too."""
        params = dict(params)
        super().__init__(pipeline, {**params.pop("generate_kwargs", {}), **params})

    def check(self) -> None:
        require("soundfile", "audio")
        if self.settings.get("return_language"):
            raise ConfigError("a row's prediction has no language; make the pipeline without return_language")
        if not self._generates():
            return check_known(self.params, _FOR_ANY_MODEL, f"this {type(self.pipeline.model).__name__}")
        return super().check()

    def samples(self) -> list[Tensors]:
        with wave.open(file := io.BytesIO(), "wb") as writer:
            writer.setparams((1, 2, 8000, 0, "NONE", ""))
            writer.writeframes((3000 * np.sin(np.arange(4000) / 3)).astype("<i2").tobytes())
        return [{"audio": np.array(file.getvalue(), object)}]

    def result_type(self) -> str:
        timed = "struct<text: string, chunks: array<struct<text: string, timestamp: array<double>>>>"
        return timed if self._is_timed() else "string"

    def answers(self, *columns: np.ndarray) -> list[Any]:
        (files,) = columns
        rate, in_pieces = self.pipeline.feature_extractor.sampling_rate, self.settings.get("chunk_length_s")
        longest = _MOST_SECONDS if in_pieces or self._is_whisper() else _MOST_SECONDS_AT_ONCE
        sounds = [decoded(file, rate, longest)[self.heard] for file in files]
        # Whisper pads every short recording to one length. For any other, a neighbour's length would show.
        may_share = self._is_whisper() and not (in_pieces or self._is_timed())
        keys = [-1 if may_share and not self._is_long(sound) else at for at, sound in enumerate(sounds)]
        answers = in_groups(sounds, keys, self._transcribed)
        return answers if self._is_timed() else [answer["text"] for answer in answers]

    def briefly(self) -> PipelineTask:
        brief: Any = super().briefly() if self._generates() else copy.copy(self)
        brief.heard = slice(_TRIAL_SECONDS * self.pipeline.feature_extractor.sampling_rate)
        return brief

    def _transcribed(self, sounds: list[np.ndarray]) -> Any:
        """Given arrays, since the pipeline would open a string as a file or URL, and hand bytes to ffmpeg."""
        own = {key: value for key, value in self.params.items() if key in _FOR_ANY_MODEL}
        generation = {key: value for key, value in self.params.items() if key not in own}
        if self._is_long(sounds[0]) and not (self.settings.get("chunk_length_s") or self._is_timed()):
            own["return_timestamps"] = True  # Whisper finds its way through a long recording by them.
        return self.pipeline(sounds, batch_size=len(sounds), generate_kwargs=generation, **own)

    def _is_whisper(self) -> bool:
        return bool(self.pipeline.type == "seq2seq_whisper")

    def _generates(self) -> bool:
        return not self.pipeline.type.startswith("ctc")

    def _is_long(self, sound: np.ndarray) -> bool:
        return self._is_whisper() and len(sound) > self.pipeline.feature_extractor.n_samples

    def _is_timed(self) -> bool:
        return bool(self.settings.get("return_timestamps"))


def decoded(file: Any, rate: int, most_seconds: int) -> np.ndarray:
    """One channel of float32 at this rate."""
    from scipy.signal import resample_poly

    soundfile = require("soundfile", "audio")
    if not isinstance(file, bytes):
        raise InputError(f"expected the bytes of an audio file, got {type(file).__name__}")
    try:
        with soundfile.SoundFile(io.BytesIO(with_true_length(file))) as sound:
            _check_header(sound, most_seconds)
            samples, own_rate = sound.read(dtype="float32", always_2d=True), sound.samplerate
    except soundfile.LibsndfileError as error:
        raise InputError(f"expected a whole WAV, FLAC, MP3 or Ogg file: {error.error_string}") from None
    if not samples.size or not np.isfinite(samples).all():
        raise InputError(f"expected sound, got {'NaN or infinite' if samples.size else 'no'} samples")
    mono = samples.mean(axis=1)
    return mono if own_rate == rate else resample_poly(mono, rate, own_rate).astype(np.float32)


def _check_header(sound: Any, most_seconds: int) -> None:
    if (cut := _CUT_OFF.search(sound.extra_info)) and int(cut[1]) < _UNKNOWN_LENGTH:
        raise InputError(f"the audio file is cut off: it declares {int(cut[1]):,} bytes of sound")
    if sound.samplerate > _HIGHEST_RATE:
        raise InputError(f"expected at most {_HIGHEST_RATE:,} samples a second, got {sound.samplerate:,}")
    most = min(most_seconds, _MOST_SAMPLES // (sound.samplerate * sound.channels))
    if (seconds := sound.frames / sound.samplerate) > most:
        advice = '; pass params={"chunk_length_s": 30} to read it in pieces' * (most_seconds < _MOST_SECONDS)
        raise InputError(f"expected at most {most:,} seconds of such audio, got {seconds:,.0f}{advice}")
