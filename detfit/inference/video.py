"""Reading and writing video with PyAV, which is an extra."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from PIL import Image

from detfit.data.images import UnreadableImageError
from detfit.errors import UserError

SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".wmv", ".flv", ".ogv"})

_TICK = Fraction(1, 60_000)  # of the written video's clock, in seconds
_USUAL_RATE = 25


class Frame(NamedTuple):
    number: int  # from 0
    seconds: float  # since the first frame
    read: Callable[[], Image.Image]


def frames(path: Path) -> Iterator[Frame]:
    """From the start, because seeking is not exact. Where the file is damaged, a last frame's `read` says why."""
    av = pyav()
    number, seconds, start = 0, 0.0, None
    try:
        with av.open(path) as container:
            if not container.streams.video:
                yield Frame(number, seconds, partial(_fail, "it has no video stream"))
                return
            stream = container.streams.video[0]
            for frame in container.decode(stream):
                time = number / (stream.guessed_rate or _USUAL_RATE) if frame.time is None else frame.time
                start = time if start is None else start
                seconds = round(float(time - start), 6)
                yield Frame(number, seconds, partial(_upright, frame))
                number += 1
    except av.FFmpegError as error:
        yield Frame(number, seconds, partial(_fail, f"from frame {number} on: {error.strerror}"))


def declared_frames(path: Path) -> int:
    """0 where the header does not say."""
    av = pyav()
    with suppress(av.FFmpegError, IndexError), av.open(path) as container:
        return container.streams.video[0].frames
    return 0


def write_video(path: Path, pictures: Iterable[tuple[float, Image.Image]]) -> None:
    """An MP4 file without sound that shows each picture from its second on. There has to be at least one."""
    av = pyav()
    with av.open(path, "w", format="mp4") as container:
        stream, ticks = container.add_stream("libx264" if "libx264" in av.codecs_available else "mpeg4"), -1
        for seconds, picture in pictures:
            # The colours are stored at half the resolution, so both sides have to be even.
            even = picture.crop((0, 0, *(side + side % 2 for side in picture.size)))
            if ticks < 0:
                stream.width, stream.height, stream.codec_context.time_base = *even.size, _TICK
            frame = av.VideoFrame.from_image(even)
            frame.pts = ticks = max(ticks + 1, round(seconds / _TICK))
            frame.time_base = _TICK
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _upright(frame: Any) -> Image.Image:
    """Phones store their frames as the sensor lies, with the angle to show them at."""
    return frame.to_image().rotate(frame.rotation, expand=True)


def _fail(reason: str) -> NoReturn:
    raise UnreadableImageError(reason)


def pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise UserError('Video needs an extra. In detfit\'s checkout: pip install ".[video]"') from error
    return av
