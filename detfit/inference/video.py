"""Reading and writing video with PyAV, which is an extra."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from PIL import Image

from detfit.errors import UserError
from detfit.images.decoding import UnreadableImageError

SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".wmv", ".flv", ".ogv"})

_TICK = Fraction(1, 60_000)  # of the written video's clock, in seconds
_USUAL_RATE = 25  # for a stream without times


class Frame(NamedTuple):
    number: int  # from 0
    seconds: float  # since the first frame
    read: Callable[[], Image.Image]
    is_damaged: bool = False


def pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise UserError('Video needs an extra. In detfit\'s checkout: pip install ".[video]"') from error
    return av


def frames(path: Path) -> Iterator[Frame]:
    """From the start, because seeking is not exact. Each damaged place counts as a frame, whose `read` says why."""
    seconds, start = 0.0, None
    for number, frame in enumerate(_decoded(path)):
        if isinstance(frame, str):
            yield Frame(number, seconds, partial(_fail, f"{frame}, at frame {number}" if number else frame), True)
            continue
        time = number / _USUAL_RATE if frame.time is None else frame.time
        start = time if start is None else start
        seconds = round(time - start, 6)
        yield Frame(number, seconds, partial(_upright, frame))


def declared_frames(path: Path) -> int:
    """0 where the header does not say."""
    av = pyav()
    with suppress(av.FFmpegError, IndexError), _opened(path) as container:
        return container.streams.video[0].frames
    return 0


def write_video(path: Path, pictures: Iterable[tuple[float, Image.Image]]) -> None:
    """An MP4 file without sound that shows each picture from its second on. There has to be at least one."""
    av = pyav()
    with av.open(path, "w", format="mp4") as container:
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


def _decoded(path: Path) -> Iterator[Any]:
    """PyAV's frames, and the reason for each gap."""
    av = pyav()
    try:
        with _opened(path) as container:
            if not container.streams.video:
                yield "it has no video stream"
                return
            for packet in container.demux(video=0):
                try:
                    yield from packet.decode()
                except av.InvalidDataError as error:
                    yield error.strerror
    except av.FFmpegError as error:
        yield error.strerror


def _upright(frame: Any) -> Image.Image:
    """Phones store their frames as the sensor lies, with the angle to show them at."""
    return frame.to_image().rotate(frame.rotation, expand=True)


def _fail(reason: str) -> NoReturn:
    raise UnreadableImageError(reason)
