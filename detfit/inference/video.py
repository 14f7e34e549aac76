"""Reading and writing video with PyAV, which is an extra."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import numpy as np
from PIL import Image, ImageOps

from detfit.errors import UserError
from detfit.images.decoding import UnreadableImageError

SUFFIXES = frozenset({
    ".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".divx", ".mpg", ".mpeg", ".m2v", ".vob",
    ".mod", ".tod", ".ts", ".mts", ".m2ts", ".m2t", ".wmv", ".asf", ".flv", ".f4v", ".ogv", ".mxf", ".dv", ".dav",
    ".rm", ".rmvb", ".lrv", ".insv", ".h264", ".264", ".h265", ".265", ".hevc", ".mjpg", ".mjpeg", ".y4m",
})  # fmt: skip

_TICK = Fraction(1, 60_000)  # of the written video's clock, in seconds
_USUAL_RATE = 25  # for a stream without times
# These are made to be cut and joined. Their clock can jump.
_STREAM_FORMATS = ("mpegts", "mpeg")
_FORMATS_WITH_LENGTH = {"mov", "matroska", "flv", "asf", "mxf"}  # and AVI; for others FFmpeg only estimates it
_TS_PACKET_BYTES = (188, 192, 204)
_LONGEST_STREAM_STEP = 10  # seconds; FFmpeg takes a longer one for a jump too
_LENGTH_TOLERANCE = 1.5  # frames


class Frame(NamedTuple):
    number: int  # from 0
    seconds: float  # since the first frame, always rising
    read: Callable[[], Image.Image]
    lost: int = 0  # at a damaged place, about how many frames it stands for


class _Gap(NamedTuple):
    reason: str
    frames: int = 1


class _Decoded(NamedTuple):
    seconds: float
    read: Callable[[], Image.Image]


class _Clock:
    """From a file's own times, which may be missing or start again, to seconds since its first frame."""

    def __init__(self, rate: float, longest_step: float) -> None:
        self._longest_allowed = longest_step
        self._time: float | None = None
        self._seconds: float | None = None
        self.step = self.longest_step = 1 / rate

    def seconds_at(self, time: float | None) -> float:
        if time is not None and self._time is not None and 0 < time - self._time <= self._longest_allowed:
            step = time - self._time
            self.longest_step = max(step, self.longest_step)
        else:
            step = self.step
        self._time, self._seconds = time, 0 if self._seconds is None else self._seconds + step
        return round(self._seconds, 6)


def pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise UserError('Video needs an extra. In detfit\'s checkout: pip install ".[video]"') from error
    return av


def frames(path: Path) -> Iterator[Frame]:
    """From the start, because seeking is not exact. Each damaged place counts as a frame, whose `read` says why."""
    seconds = 0.0
    for number, frame in enumerate(_decoded(path)):
        if isinstance(frame, _Gap):
            reason = f"{frame.reason}, at frame {number}" if number else frame.reason
            yield Frame(number, seconds, partial(_fail, reason), frame.frames)
        else:
            seconds = frame.seconds
            yield Frame(number, seconds, frame.read)


def declared_frames(path: Path) -> int:
    """0 where the header does not say."""
    with suppress(UserError), suppress(pyav().FFmpegError, IndexError), _opened(path) as container:
        return container.streams.video[0].frames
    return 0


def write_video(file: Path | BinaryIO, pictures: Iterable[tuple[float, Image.Image]]) -> None:
    """An MP4 file without sound that shows each picture from its second on. There has to be at least one."""
    av = pyav()
    with av.open(file, "w", format="mp4") as container:
        stream, ticks = container.add_stream("libx264" if "libx264" in av.codecs_available else "mpeg4"), -1
        for seconds, picture in pictures:
            # The colours are stored at half the resolution, so both sides have to be even.
            width, height = (side + side % 2 for side in picture.size)
            even = picture.crop((0, 0, width, height))
            if ticks < 0:
                codec = stream.codec_context
                codec.width, codec.height, codec.time_base = *even.size, _TICK
            frame = av.VideoFrame.from_image(even)
            frame.pts = ticks = max(ticks + 1, round(seconds / _TICK))
            frame.time_base = _TICK
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _opened(path: Path) -> Any:
    """Before version 19, PyAV fails on a title that is not UTF-8 unless it is told otherwise."""
    av = pyav()
    return av.open(path) if int(av.__version__.partition(".")[0]) >= 19 else av.open(path, metadata_errors="replace")


def _decoded(path: Path) -> Iterator[_Decoded | _Gap]:
    try:
        av = pyav()
    except UserError as error:
        yield _Gap(str(error))
        return
    try:
        with _opened(path) as container:
            # A cover picture or a thumbnail is a video stream too.
            stream = container.streams.best("video")
            yield from [_Gap("it has no video stream")] if stream is None else _frames_of(container, stream)
    except av.FFmpegError as error:
        yield _Gap(error.strerror)


def _frames_of(container: Any, stream: Any) -> Iterator[_Decoded | _Gap]:
    is_stream, is_avi = container.format.name in _STREAM_FORMATS, container.format.name == "avi"
    clock = _Clock(float(stream.guessed_rate or _USUAL_RATE), _LONGEST_STREAM_STEP if is_stream else math.inf)
    aspect, start, end, is_empty = stream.sample_aspect_ratio or 1, 0.0, 0.0, True
    for packet in container.demux():  # the sound too, since the file's length is that of its longest stream
        if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
            start = min(start, float(ticks * packet.time_base))
            end = max(end, float((ticks + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not stream:
            continue
        try:
            decoded = packet.decode()
        except pyav().InvalidDataError as error:
            is_empty = False
            yield _Gap(error.strerror)
            continue
        for frame in decoded:
            # AVI stores no times of showing, so a frame's own would be in the order of decoding.
            ticks, is_empty = frame.dts if is_avi else frame.pts, False
            seconds = clock.seconds_at(None if ticks is None else float(ticks * stream.time_base))
            if frame.is_corrupt:
                yield _Gap("its picture is damaged")
            else:
                yield _Decoded(seconds, partial(_shown, frame, aspect))
    declared = _declared_seconds(container, stream)
    missing = declared - (end - start)
    if missing > _LENGTH_TOLERANCE * clock.longest_step:
        yield _Gap(f"it is cut short by {missing:.2f} of its {declared:.2f} seconds", round(missing / clock.step))
    elif container.format.name == "mpegts" and all(container.size % size for size in _TS_PACKET_BYTES):
        yield _Gap("it is cut short within a packet")
    elif is_empty:
        yield _Gap("it has no frames")


def _declared_seconds(container: Any, stream: Any) -> float:
    if container.format.name == "avi":  # FFmpeg shortens its duration to suit the file's size
        return float(stream.frames * stream.time_base)
    if _FORMATS_WITH_LENGTH.isdisjoint(container.format.name.split(",")):
        return 0
    return (container.duration or 0) / pyav().time_base


def _shown(frame: Any, aspect: Fraction | int) -> Image.Image:
    """As a player shows it. Pixels may be stored oblong, and a phone stores them as its sensor lies."""
    image = frame.to_image()
    if aspect != 1:
        image = image.resize((max(1, round(image.width * aspect)), image.height), Image.Resampling.BICUBIC)
    if (stored := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    # It takes a row (x, y) to the place where it is shown.
    (a, b), (c, d) = np.frombuffer(bytes(stored), np.int32).reshape(3, 3)[:2, :2].tolist()
    if a * d < b * c:
        image, a, b = ImageOps.mirror(image), -a, -b
    return image.rotate(-round(math.degrees(math.atan2(b, a))), expand=True)


def _fail(reason: str) -> NoReturn:
    raise UnreadableImageError(reason)
