"""Decodes the bytes of an audio file for a speech model, and refuses a file that is cut off or too long.

libsndfile does the decoding, but needs help with MP3. An MP3 file is a series of frames, and only an optional first
frame, the "Xing" header, says how many there are. Without it, libsndfile guesses the length from the first frame's
bit rate, and silently stops reading there. So we count the frames, and give the file the header that it lacks.
"""

from __future__ import annotations

import io
import re
import struct
from typing import Any

import numpy as np

from ....core.errors import InputError, require

# A small file can declare hours of silence, or any rate. A row fails if its file declares more than these limits.
MOST_SECONDS = 3600
_MOST_SAMPLES = 2**28
_HIGHEST_RATE = 384_000

# libsndfile logs this for a WAV file that holds fewer bytes than it declares.
_CUT_OFF = re.compile(r"^data : (\d+) \(should be \d+\)", re.MULTILINE)
_UNKNOWN_LENGTH = 0x7FFF0000  # A WAV file that was written to a pipe declares at least this many bytes.

# An MP3 frame starts with four bytes. They hold the MPEG version, and an index into each of the next two tables.
_FRAME_START = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_KILOBITS = (
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),  # MPEG 1
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),  # MPEG 2 and 2.5
)
_RATES = (44_100, 48_000, 32_000, 0)
_RATE_DIVISORS = {3: 1, 2: 2, 0: 4}  # The keys are the codes for MPEG 1, 2 and 2.5.
_HAS_FRAME_COUNT = 1  # This is a flag in the Xing header.


def decoded(file: Any, rate: int, most_seconds: int) -> np.ndarray:
    """The sound as float32 samples at this rate, with its channels averaged."""
    from scipy.signal import resample_poly

    soundfile = require("soundfile", "audio")
    if not isinstance(file, bytes):
        raise InputError(f"expected the bytes of an audio file, got {type(file).__name__}")
    try:
        with soundfile.SoundFile(io.BytesIO(_with_true_length(file))) as sound:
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
        advice = '; pass params={"chunk_length_s": 30} to read it in pieces' * (most_seconds < MOST_SECONDS)
        raise InputError(f"expected at most {most:,} seconds of such audio, got {seconds:,.0f}{advice}")


def _with_true_length(file: bytes) -> bytes:
    """Gives an MP3 file a correct Xing header, or raises if it is cut off. Other files are returned as they are."""
    start = _after_tag(file)
    if not (size := _frame_size(file, start)):
        return file
    count, place = _count_frames(file, start), start + _header_size(file, start)
    name, flags, declared = struct.unpack(">4sII", file[place : place + 12].ljust(12, b"\0"))
    if name in (b"Xing", b"Info") and flags & _HAS_FRAME_COUNT:
        if count < declared:
            raise InputError(
                f"the audio file is cut off: it declares {declared:,} frames, and holds {count - 1:,}"
            )
        if count <= declared + 1:  # Our count includes the header's own frame.
            return file
        # Several files were joined, and this header is the first one's.
        start, count = start + size, count - 1
    # The new frame has the file's version, rate and channels, no checksum, and a bit rate that leaves enough room.
    header = bytes([0xFF, file[start + 1] | 1, 0xA0 | file[start + 2] & 0x0C, file[start + 3]])
    frame = header.ljust(_header_size(header, 0), b"\0") + struct.pack(
        ">4sII", b"Xing", _HAS_FRAME_COUNT, count
    )
    return frame.ljust(_frame_size(header, 0), b"\0") + file[start:]


def _after_tag(file: bytes) -> int:
    """Where the first frame starts, after any ID3 tag. Such a tag gives its size in four bytes of seven bits."""
    if not file.startswith(b"ID3") or len(file) < 10:
        return 0
    end = 10 + sum(byte << shift for byte, shift in zip(file[6:10], (21, 14, 7, 0), strict=True))
    found = _FRAME_START.search(file, end, end + 4096)
    return found.start() if found else end


def _frame_size(file: bytes, at: int) -> int:
    """The bytes in the frame that starts here, or 0 if none does."""
    if not _FRAME_START.match(file, at) or at + 4 > len(file):
        return 0
    divisor = _RATE_DIVISORS[file[at + 1] >> 3 & 3]
    kilobits, rate = _KILOBITS[divisor > 1][file[at + 2] >> 4], _RATES[file[at + 2] >> 2 & 3] // divisor
    samples, padding = 576 if divisor > 1 else 1152, file[at + 2] >> 1 & 1
    return samples * kilobits * 1000 // 8 // rate + padding if kilobits and rate else 0


def _header_size(file: bytes, at: int) -> int:
    """The bytes before the word "Xing" in a frame: the first four, and a block called the side information."""
    is_first_version, is_mono = file[at + 1] >> 3 & 3 == 3, file[at + 3] >> 6 == 3
    return 4 + ((17 if is_mono else 32) if is_first_version else (9 if is_mono else 17))


def _count_frames(file: bytes, at: int) -> int:
    """Counts the frames from the offset ``at`` on, skipping tags and junk between them.

    Junk can look like a frame. So a frame that comes after junk counts only if another follows it directly.
    """
    count, follows_frame = 0, True
    while found := _FRAME_START.search(file, at):
        follows_frame &= found.start() == at
        size, at = _frame_size(file, found.start()), found.start()
        is_frame = 0 < size <= len(file) - at and (follows_frame or _frame_size(file, at + size) > 0)
        count, at, follows_frame = count + is_frame, at + (size if is_frame else 1), is_frame
    return count
