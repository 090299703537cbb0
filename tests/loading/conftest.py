import pytest

from robowin.media import video_source


@pytest.fixture
def count_decoded(monkeypatch):
    """Gives a function that tells how many video frames this process has decoded for use so far."""
    pictures = []
    make_picture = video_source.VideoPicture
    monkeypatch.setattr(video_source, "VideoPicture", lambda *parts: pictures.append(None) or make_picture(*parts))
    return lambda: len(pictures)
