import shutil
import uuid

import pytest

from tests.runs.stores import Folder, Seaweed


@pytest.fixture(scope="session")
def _seaweed(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        server.start()
    yield server
    server.stop()


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def server(request, tmp_path_factory, monkeypatch):
    if request.param == "folder":
        server = Folder(tmp_path_factory.mktemp("store"))
        server.start()
        return server
    server = request.getfixturevalue("_seaweed")
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def url(server):
    return f"{server.url}/{uuid.uuid4().hex}"
