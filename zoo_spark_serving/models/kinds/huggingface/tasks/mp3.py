"""The length of an MP3 file.

Only an optional header frame says how long such a file is. Without it, libsndfile guesses from the first frame's
bit rate, and stops reading there. So the frames are counted, and the file gets the header that it lacks.
"""

from __future__ import annotations

import re
import struct

from .....core.errors import InputError

# Layer III's, by the index in a frame's header. The first of each pair is for MPEG 1.
_KILOBITS = (
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
)
_RATES = (44_100, 48_000, 32_000, 0)
_SLOWER_BY = {3: 1, 2: 2, 0: 4}
"""By the version in a frame's header: MPEG 1, 2 and 2.5."""
_FRAME_START = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_HAS_FRAME_COUNT = 1


def with_true_length(file: bytes) -> bytes:
    """Any other kind of file comes back as it is. Raises for an MP3 file that is cut off."""
    start = _after_tag(file)
    if not (size := _frame_size(file, start)):
        return file
    count, place = _count_frames(file, start), start + _header_size(file, start)
    if (
        file[place : place + 4] in (b"Xing", b"Info")
        and file[place + 7 : place + 8]
        and file[place + 7] & _HAS_FRAME_COUNT
    ):
        declared = int.from_bytes(file[place + 8 : place + 12], "big")
        if count < declared:
            raise InputError(
                f"the audio file is cut off: it declares {declared:,} frames, and holds {count - 1:,}"
            )
        if count <= declared + 1:
            return file
        start, count = start + size, count - 1  # Several files were joined, and the header is of the first.
    header = bytes([0xFF, file[start + 1] | 1, 0xA0 | file[start + 2] & 0x0C, file[start + 3]])
    frame = (
        header.ljust(_header_size(header, 0), b"\0") + b"Xing" + struct.pack(">II", _HAS_FRAME_COUNT, count)
    )
    return frame.ljust(_frame_size(header, 0), b"\0") + file[start:]


def _after_tag(file: bytes) -> int:
    """An ID3 tag gives its size in four bytes of seven bits each."""
    if not file.startswith(b"ID3") or len(file) < 10:
        return 0
    end = 10 + sum(byte << shift for byte, shift in zip(file[6:10], (21, 14, 7, 0), strict=True))
    found = _FRAME_START.search(file, end, end + 4096)
    return found.start() if found else end


def _frame_size(file: bytes, at: int) -> int:
    """0 where no frame starts."""
    if not _FRAME_START.match(file, at) or at + 4 > len(file):
        return 0
    slower = _SLOWER_BY[file[at + 1] >> 3 & 3]
    kilobits, rate = _KILOBITS[slower > 1][file[at + 2] >> 4], _RATES[file[at + 2] >> 2 & 3] // slower
    return (
        (72_000 if slower > 1 else 144_000) * kilobits // rate + (file[at + 2] >> 1 & 1)
        if kilobits and rate
        else 0
    )


def _header_size(file: bytes, at: int) -> int:
    """With the side information, which the Xing header follows."""
    is_first_version, is_mono = file[at + 1] >> 3 & 3 == 3, file[at + 3] >> 6 == 3
    return 4 + ((17 if is_mono else 32) if is_first_version else (9 if is_mono else 17))


def _count_frames(file: bytes, at: int) -> int:
    """Tags and junk between frames are passed over."""
    count, is_in_step = 0, True
    while found := _FRAME_START.search(file, at):
        is_in_step &= found.start() == at
        size, at = _frame_size(file, found.start()), found.start()
        is_in_step = (
            bool(size) and at + size <= len(file) and (is_in_step or _frame_size(file, at + size) > 0)
        )
        count, at = count + is_in_step, at + (size if is_in_step else 1)
    return count
