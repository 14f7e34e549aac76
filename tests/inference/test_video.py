"""`make test-newest` runs this with the latest PyAV, whose arguments differ."""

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
