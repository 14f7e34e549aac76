"""`save.mirror`, against SeaweedFS's S3 server where `weed` is installed, and otherwise against a folder."""

import os
import shutil
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

import fsspec
import psutil
import pytest

import detfit
from detfit.config.compose import compose
from detfit.runs.checkpoints import CheckpointFolder
from detfit.runs.mirror import Mirror
from detfit.runs.state import Position
from harness import Command, checkpoint, differences, fault, free_port, rows, run

RUN = Path("run")
SECRET = "a-secret-of-the-store"


class Folder:
    def __init__(self, root):
        self.root, self.url, self.env = root, f"file://{root}/store", {}

    def start(self):
        (self.root / "store").unlink(missing_ok=True)
        (self.root / "down").mkdir(exist_ok=True)
        (self.root / "down").rename(self.root / "store")

    def stop(self):
        (self.root / "store").rename(self.root / "down")
        (self.root / "store").touch()


class Seaweed:
    def __init__(self, root):
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self.root, self.ports, self.url = root, {name: free_port() for name in names}, "s3://bucket"
        self.env = {"AWS_ACCESS_KEY_ID": "detfit", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_DEFAULT_REGION": "us-east-1"}
        self.env |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}", "NO_PROXY": "127.0.0.1"}
        self.env |= {"AWS_EC2_METADATA_DISABLED": "true"}

    def start(self):
        command = ["weed", "server", "-s3", f"-dir={self.root}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=50"]
        command += ["-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in self.ports.items())]
        with (self.root / "log").open("a") as log:
            self.server = subprocess.Popen(command, env=os.environ | self.env, cwd=self.root, stderr=log, stdout=log)
        store, deadline = fsspec.filesystem("s3", skip_instance_cache=True), time.monotonic() + 90
        while self.server.poll() is None and time.monotonic() < deadline:
            with suppress(Exception):
                store.makedirs("bucket", exist_ok=True)
                store.pipe("bucket/ready", b"ready" * 100_000)
                return
            time.sleep(0.2)
        raise TimeoutError((self.root / "log").read_text()[-3000:])

    def stop(self):
        self.server.kill()
        self.server.wait()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = (Seaweed if shutil.which("weed") else Folder)(tmp_path_factory.mktemp("store"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture
def url(server):
    return f"{server.url}/{uuid.uuid4().hex}"


@pytest.mark.slow
def test_a_run_whose_machine_is_lost_goes_on_from_the_mirror(exact, unbroken, url):
    command, mirror = (*exact, "resume=auto", "run_dir=run", f"save.mirror={url}"), Mirror(url)
    with Command(*command, *fault("Trouble", what="hang", where="step", rank=0, nth=10)) as job:
        job.wait_until(lambda: mirror.position() == (4, 1, 0), every=0.3)
    shutil.rmtree(RUN)
    assert "would overwrite" in run(*exact, f"save.mirror={url}", expect=2).output
    assert "at step 4" in run(*command, "+callbacks.Trouble=null", "trainer.devices=2").output
    assert differences(RUN, unbroken) == []
    assert not any(SECRET.encode() in file.read_bytes() for file in RUN.rglob("*") if file.is_file())

    run("train", f"resume={url}", "epochs=3", "stop_at_step=9", "run_dir=longer")
    assert rows(Path("longer"))[:-1] == rows(unbroken) and mirror.position().step == 9
    run(*exact, f"init_from={url}/checkpoints/last.ckpt", "stop_at_step=1", "run_dir=new")
    assert rows(Path("new"))[0]["train/loss"] < rows(unbroken)[0]["train/loss"]
    assert detfit.load(url).classes == ["disc", "square", "triangle"]


def upload_until_killed(arguments):
    """Dies with half of the last checkpoint sent."""
    copy = shutil.copyfileobj

    def copy_half(source, target, length):
        if source.name.endswith("last.ckpt"):
            target.write(source.read(100_000) * 600)  # enough for S3 to get a part
            target.flush()
            psutil.Process().kill()
        copy(source, target, length)

    shutil.copyfileobj = copy_half
    Mirror(arguments[0]).upload(Path(arguments[1]), Position(999, 0, 0))


@pytest.mark.slow
def test_a_kill_in_an_upload_leaves_a_whole_run(exact, unbroken, url):
    run(*exact, "stop_at_step=5", "run_dir=run", f"save.mirror={url}")
    run(url, unbroken, main=f"{__name__}:upload_until_killed", expect=-9)
    Mirror(url).download(Path("fetched"))
    assert checkpoint(Path("fetched"))["global_step"] == 5 and len(CheckpointFolder(Path("fetched")).files()) == 2
    run("train", f"resume={url}", "run_dir=other")
    assert differences(Path("other"), unbroken) == []


@pytest.mark.parametrize("seconds", [0, pytest.param(60, marks=pytest.mark.variant)])
def test_a_store_that_is_down_stops_no_step_and_catches_up(exact, unbroken, server, url, seconds):
    pause = fault("Trouble", what="pause", where="step", rank=0)
    with Command(*exact, *pause, "run_dir=run", f"save.mirror={url}") as job:
        job.wait_until(lambda: "Run folder" in job.output)
        server.stop()
        try:
            job.wait_until(lambda: "epoch 2/2  val" in job.output and "Training goes on" in job.output)
            time.sleep(seconds)
        finally:
            server.start()
        assert job.wait().code == 0
    Mirror(url).download(Path("fetched"))
    assert differences(Path("fetched"), unbroken) == []


@pytest.mark.parametrize(
    ("url", "says"), [("s3://me:hunter2@bucket/run", "credentials in the environment"), ("nope://a", "fsspec knows")]
)
def test_a_wrong_url_is_refused(url, says):
    with pytest.raises(detfit.UserError, match=says) as caught:
        Mirror(compose([f"save.mirror={url}"]).config.save.mirror)
    assert "hunter2" not in str(caught.value)
