"""`save.mirror`, against a folder and an S3 server."""

import shutil
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest

import detfit
from detfit import cli
from detfit.config.compose import compose
from detfit.runs import store
from detfit.runs.checkpoints import CheckpointFolder
from detfit.runs.folder import run_in
from detfit.runs.lease import Lease
from detfit.runs.mirror import Mirror
from detfit.runs.state import Position
from harness import Command, checkpoint, differences, fault, rows, run
from tests.runs.stores import SECRET

RUN = Path("run")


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

    run("train", f"resume={url}", "epochs=3", "stop_at_step=9", "run_dir=longer", f"save.mirror={url}")
    assert rows(Path("longer"))[:-1] == rows(unbroken) and mirror.position().step == 9
    run(*exact, f"init_from={url}/checkpoints/last.ckpt", "stop_at_step=1", "run_dir=new")
    at_the_start, first_step = rows(Path("new"))
    assert at_the_start["step"] == 0 and first_step["train/loss"] < rows(unbroken)[0]["train/loss"]
    assert detfit.load(url).classes == ["disc", "square", "triangle"]


def upload_until_killed(arguments):
    """Dies with half of the last checkpoint sent."""

    def copy_half(self, source, target):
        if getattr(source, "name", "").endswith("last.ckpt"):
            target.write(source.read(100_000) * 200)  # enough for S3 to get a part
            target.flush()
            psutil.Process().kill()
        shutil.copyfileobj(source, target)

    store.Store._copy = copy_half
    own = run_in(folder := Path(arguments[1]))
    Mirror(arguments[0]).upload(folder, own, Position(999, 0, 0), Lease(own.id))


@pytest.mark.slow
def test_a_kill_in_an_upload_leaves_a_whole_run(exact, unbroken, url):
    run(*exact, "stop_at_step=5", "run_dir=run", f"save.mirror={url}")
    run("train", "resume=run", "save.mirror=null")
    run(url, "run", main=f"{__name__}:upload_until_killed", expect=-9)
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
    ("url", "says"),
    [
        ("s3://me:hunter2@bucket/run", "credentials in the environment"),
        ("nope://a", "fsspec knows"),
        ("s3://bucket/run?sig=hunter2", "holds a secret"),
    ],
)
def test_a_wrong_url_is_refused(url, says):
    with pytest.raises(detfit.UserError, match=says) as caught:
        Mirror(compose([f"save.mirror={url}"]).config.save.mirror).position()
    assert "hunter2" not in str(caught.value)


def test_a_run_whose_last_upload_fails_does_not_succeed_and_a_resume_sends_the_rest(exact, unbroken, server, url):
    pause = fault("Trouble", what="pause", where="step", rank=0)
    with Command(*exact, *pause, "run_dir=run", f"save.mirror={url}", "guards.outage_seconds=0.3") as job:
        job.wait_until(lambda: "Run folder" in job.output)
        server.stop()
        try:
            outcome = job.wait()
        finally:
            server.start()
    assert outcome.code == 1 and "lacks the last checkpoint" in outcome.output and "Done" not in outcome.output
    assert outcome.output.endswith(f"resume={RUN.absolute()} save.mirror={url}\n")
    assert (
        "already finished" in run("train", "resume=run", "+callbacks.Trouble=null", "guards.outage_seconds=60").output
    )
    Mirror(url).download(Path("fetched"))
    assert differences(Path("fetched"), unbroken) == []


@pytest.fixture
def silent_store(monkeypatch):
    """It accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=64) as listener:
        settings = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        settings |= {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "AWS_EC2_METADATA_DISABLED": "true"}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        listener.settimeout(60)
        yield listener


def with_short_waits(arguments):
    store.ANSWER_SECONDS = 0.5
    cli.main(arguments)


@pytest.mark.parametrize("key", ["save.mirror", "resume", "init_from"])
def test_a_store_that_never_answers_is_given_up(tiny, silent_store, key):
    outcome = run(*tiny, f"{key}=s3://bucket/run", main=f"{__name__}:with_short_waits", expect=1)
    assert "Cannot reach s3://bucket/run: no answer in 0.5 s" in outcome.output


@pytest.mark.parametrize("in_a_rank", [False, True], ids=["at the start", "at the end"])
def test_a_wait_for_a_store_hears_signals(tiny, silent_store, in_a_rank):
    if in_a_rank:
        run(*tiny, "run_dir=run", "stop_at_step=7")
    command = (*tiny, "resume=auto", "run_dir=run", "save.mirror=s3://bucket/run")
    main = f"{__name__}:with_short_waits" if in_a_rank else "detfit.cli:main"
    with Command(*command, main=main) as job, silent_store.accept()[0]:
        job.wait_until(lambda: not in_a_rank or "epoch 2/2  val" in job.output)
        job.signal_group(signal.SIGTERM)
        assert job.wait(seconds=12).code in (1, 143)
