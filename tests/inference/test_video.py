"""`make test-newest` runs this with the latest PyAV, whose arguments differ."""

import struct
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from detfit.inference import video

av = pytest.importorskip("av")


def test_a_written_video_is_read_back_also_with_a_title_that_is_not_utf8(tmp_path):
    path = tmp_path / "clip.mp4"
    video.write_video(path, [(seconds, Image.new("RGB", (33, 20), "red")) for seconds in (0, 0.5, 2)])
    content = path.read_bytes()
    assert b"Lavf" in content  # the encoder's name, in the metadata
    path.write_bytes(content.replace(b"Lavf", b"caf\xe9"))
    frames = list(video.frames(path))
    assert [(frame.seconds, frame.read().size) for frame in frames] == [(0, (34, 20)), (0.5, (34, 20)), (2, (34, 20))]
    assert video.declared_frames(path) == 3


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (32, 64, 3), np.uint8))


def write_clip(path, count=12, codec="mpeg4", pixels="yuv420p", aspect=None, sound_seconds=0, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=25)
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = 64, 32, pixels
        if aspect:
            context.sample_aspect_ratio = aspect
        sound = container.add_stream("aac", rate=8000) if sound_seconds else None
        for number in range(count):
            container.mux(stream.encode(av.VideoFrame.from_image(noise(number))))
        container.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), "f4"), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*sound.encode(silence), *sound.encode()])
    return path


@pytest.mark.parametrize(
    ("matrix", "change"),
    [
        ((-1, 0, 0, 1), "FLIP_LEFT_RIGHT"),
        ((1, 0, 0, -1), "FLIP_TOP_BOTTOM"),
        ((-1, 0, 0, -1), "ROTATE_180"),
        ((0, 1, -1, 0), "ROTATE_270"),
        ((0, -1, 1, 0), "ROTATE_90"),
        ((0, 1, 1, 0), "TRANSPOSE"),
        ((0, -1, -1, 0), "TRANSVERSE"),
    ],
)
def test_a_frame_is_turned_and_mirrored_as_a_player_does(tmp_path, matrix, change):
    path = write_clip(tmp_path / "a.mov", 1, "png", "rgb24")
    # The track header's matrix, set in the file because PyAV writes one only from 17.1 on.
    level, own = (struct.pack(">5i", a << 16, b << 16, 0, c << 16, d << 16) for a, b, c, d in ((1, 0, 0, 1), matrix))
    start, box, track = path.read_bytes().partition(b"tkhd")
    path.write_bytes(start + box + track.replace(level, own, 1))
    (frame,) = video.frames(path)
    assert frame.read() == noise(0).transpose(Image.Transpose[change])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
@pytest.mark.parametrize(("aspect", "width"), [(Fraction(4, 3), 85), (Fraction(1, 2), 32)])
def test_oblong_pixels_are_made_square(tmp_path, name, aspect, width):
    (frame,) = video.frames(write_clip(tmp_path / name, 1, aspect=aspect))
    assert frame.read().size == (width, 32)


CLIPS = [
    ("a.mp4", {"movflags": "faststart", "codec": "libx264"}),
    ("a.mov", {"movflags": "faststart"}),
    ("a.mkv", {"codec": "libx264"}),
    ("a.webm", {"codec": "libvpx"}),
    ("a.avi", {}),
    ("a.avi", {"codec": "libx264"}),
    ("a.flv", {"codec": "flv"}),
    ("a.wmv", {"codec": "wmv2"}),
    ("a.ts", {"codec": "mpeg2video"}),
]


@pytest.mark.parametrize(("name", "options"), CLIPS)
def test_a_clip_that_is_cut_short_says_so_and_a_whole_one_does_not(tmp_path, name, options):
    path = write_clip(tmp_path / name, **options)
    assert [(frame.seconds, frame.lost) for frame in video.frames(path)] == [(number / 25, 0) for number in range(12)]
    content = path.read_bytes()
    for share in (0.7, 0.5, 0.05):
        path.write_bytes(content[: int(share * len(content)) - 1])
        assert any(frame.lost for frame in video.frames(path))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_sound_that_outlasts_the_picture_is_no_damage(tmp_path, name):
    assert [frame.lost for frame in video.frames(write_clip(tmp_path / name, sound_seconds=2))] == [0] * 12


@pytest.mark.parametrize("offset", ["0", "3600"])
def test_the_seconds_go_on_where_the_clock_jumps(tmp_path, offset):
    parts = [write_clip(tmp_path / "a.ts", 3, "libx264", output_ts_offset=own).read_bytes() for own in ("0", offset)]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    assert [frame.seconds for frame in video.frames(tmp_path / "a.ts")] == [number / 25 for number in range(6)]
