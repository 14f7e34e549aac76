"""No command changes a run but its own. Each test compares the other run's bytes before and after."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import fsspec
import pytest
import safetensors

from detfit.datasets.demo import write_shapes
from detfit.errors import UserError
from detfit.runs import lease as leases
from detfit.runs.checkpoints import CheckpointFolder, read_checkpoint
from detfit.runs.folder import run_in
from detfit.runs.identity import Identity
from detfit.runs.lease import Lease
from detfit.runs.mirror import Mirror
from detfit.runs.state import Position
from detfit.runs.store import Store
from harness import Command, checkpoint, differences, fault, rows, run, srun
from tests.runs.stores import snapshot

A, B = Path("a"), Path("b")
START = Position(0, 0, 0)


@pytest.fixture(scope="module")
def _stopped(exact, made_once):
    return made_once("stopped at 2", lambda run_dir: run(*exact, "stop_at_step=2", f"run_dir={run_dir}"))


@pytest.fixture
def a(unbroken):
    """A finished run."""
    return run_in(shutil.copytree(unbroken, A))


@pytest.fixture
def b(_stopped):
    """Another run of the same recipe, at step 2."""
    return run_in(shutil.copytree(_stopped, B))


@pytest.fixture
def mirror_of_a(a, url):
    lease = Lease(a.id)
    Mirror(url).upload(A, a, read_checkpoint(A / "checkpoints/last.ckpt").position, lease)
    lease.release(Store(url))
    return url


def refused(*command, untouched):
    before = [snapshot(place) for place in untouched]
    output = run(*command, expect=2).output
    assert [snapshot(place) for place in untouched] == before and all(before)
    assert "Traceback" not in output and "epoch 1/" not in output
    return output


def test_the_id_is_in_the_folder_the_checkpoints_the_mirror_and_the_export(b, url):
    assert f"Run id: {b.id}" in run("train", "resume=b", f"save.mirror={url}").output
    run("export", "checkpoint=b", "output=model.safetensors")
    assert json.loads((B / "run.json").read_text()) == {"id": b.id, "parent": None} and Mirror(url).run() == b
    assert {read_checkpoint(path).run for path in [*CheckpointFolder(B).files(), Path("model.safetensors")]} == {b}
    assert not [name for name in snapshot(url) if "lease" in name]


def test_another_runs_mirror_is_neither_pulled_nor_overwritten(exact, a, b, mirror_of_a):
    mirror = f"save.mirror={mirror_of_a}"
    for how in (("resume=auto", "run_dir=b"), ("resume=b",)):
        output = refused(*exact, *how, mirror, untouched=[B, mirror_of_a])
        assert a.id in output and b.id in output
    assert a.id in refused(*exact, "run_dir=new", mirror, untouched=[mirror_of_a])
    assert a.id in refused(*exact, "--multirun", "seed=0,1", mirror, untouched=[mirror_of_a])


def test_a_mirror_that_is_behind_is_still_another_runs(a, b, url):
    run("train", "resume=b", "stop_at_step=3", f"save.mirror={url}")
    assert b.id in refused("train", "resume=a", "epochs=3", f"save.mirror={url}", untouched=[A, url])
    assert b.id in refused("train", "resume=a", f"save.mirror={url}", untouched=[A, url])


def test_a_mirror_of_another_recipe_is_not_pulled_into_an_empty_folder(exact, mirror_of_a):
    refused(*exact, "seed=5", "resume=auto", "run_dir=new", f"save.mirror={mirror_of_a}", untouched=[mirror_of_a])
    run(*exact, "seed=5", "run_dir=new", "stop_at_step=1")


def test_nodes_with_different_runs_hand_nothing_over(exact, a, b, tmp_path):
    nodes = [tmp_path / "first", tmp_path / "second"]
    for node, folder in zip(nodes, (B, A), strict=True):
        shutil.copytree(folder, node / "run")
    before, task = [snapshot(node) for node in nodes], (*exact, "resume=auto", "run_dir=run")
    outcomes = srun(task, task, cwds=nodes)
    output = "".join(outcome.output for outcome in outcomes)
    assert [outcome.code for outcome in outcomes] == [2, 2] and a.id in output and b.id in output
    assert [snapshot(node) for node in nodes] == before


@pytest.mark.parametrize("resume", ["null", "auto"])
def test_a_run_folder_is_no_mirror(exact, a, resume):
    assert a.id in refused(*exact, f"resume={resume}", "run_dir=new", "save.mirror=a", untouched=[A])


def test_a_run_is_not_its_own_mirror(b):
    assert "is a run folder" in refused("train", "resume=b", "save.mirror=b", untouched=[B])


@pytest.mark.parametrize("name", ["config.yaml", "photos/cat.jpg", "run.json"])
def test_the_users_files_are_no_mirror(exact, url, name):
    with fsspec.open(f"{url}/{name}", "w", skip_instance_cache=True) as file:
        file.write("mine")
    output = refused(*exact, "resume=auto", "run_dir=new", f"save.mirror={url}", untouched=[url])
    assert name.partition("/")[0] in output


def test_a_branch_has_its_own_id_and_no_mirror_unless_it_is_given_one(unbroken, b, url):
    run("train", "resume=b", "stop_at_step=5", f"save.mirror={url}")
    before = snapshot(B), snapshot(url)
    run("train", "resume=b", "run_dir=branch", "stop_at_step=5")
    run("train", "resume=branch")
    run("train", f"resume={url}", "run_dir=from_mirror")
    run("train", "resume=b", "run_dir=mirrored", f"save.mirror={url}-2")
    assert b.id in refused("train", "resume=b", "run_dir=new", f"save.mirror={url}", untouched=[url])
    assert (snapshot(B), snapshot(url)) == before
    branches = [Path(name) for name in ("branch", "from_mirror", "mirrored")]
    assert len({b.id, *(run_in(folder).id for folder in branches)}) == 4
    assert Mirror(f"{url}-2").run() == run_in(branches[2])
    for folder in branches:
        assert run_in(folder).parent == b.id and differences(folder, unbroken) == []
        assert {read_checkpoint(path).run for path in CheckpointFolder(folder).files()} == {run_in(folder)}


def test_a_resume_of_a_mirror_without_run_dir_is_that_run(b, url):
    run("train", "resume=b", "stop_at_step=3", f"save.mirror={url}")
    run("train", f"resume={url.removeprefix('file://')}")
    (folder,) = Path("runs").iterdir()
    assert run_in(folder) == b and Mirror(url).position().step == 8


def test_each_trial_of_a_sweep_has_its_own_mirror(exact, url):
    command = (*exact, "--multirun", "seed=0,1", "epochs=1", "resume=auto", "run_dir=sweep", f"save.mirror={url}")
    assert "Resuming" not in run(*command).output
    trials = [run_in(Path("sweep", number)) for number in "01"]
    assert trials[0] != trials[1] and [Mirror(f"{url}/{number}").run() for number in "01"] == trials
    before = snapshot(url)
    shutil.rmtree("sweep")
    assert run(*command).output.count("already finished") == 2 and snapshot(url) == before
    assert [checkpoint(Path("sweep", number))["detfit"]["config"]["seed"] for number in "01"] == [0, 1]


def test_a_second_live_job_is_kept_out_of_a_mirror(exact, url):
    command = (*exact, "epochs=500", f"save.mirror={url}")
    with Command(*command, *fault("Trouble", what="hang", where="step", rank=0, nth=10), "run_dir=a") as first:
        first.wait_until(lambda: Mirror(url).position() == (4, 1, 0), every=0.2)
        first.signal_group(signal.SIGSTOP)  # or it would renew its lease between the snapshots
        output = refused(*command, "+callbacks.Trouble=null", "resume=auto", "run_dir=b", untouched=[A, url])
        assert f"in use by run {run_in(A).id}, pid {first.pid}" in output
    run(*command, "+callbacks.Trouble=null", "resume=auto", "run_dir=b", "stop_at_step=5")
    assert run_in(B) == run_in(A)


def test_a_job_on_another_machine_holds_its_mirror_for_as_long_as_it_renews_its_lease(url, monkeypatch):
    monkeypatch.setattr(leases, "_POLL_SECONDS", 0.02)
    own, theirs = Identity.new(), replace(Lease("theirs"), process_space="another machine")
    Mirror(url).claim(Identity("theirs", None), START, theirs)
    with ThreadPoolExecutor(1) as pool:
        claim = pool.submit(Mirror(url).claim, own, START, Lease(own.id))
        while not claim.done():
            theirs.renew(Store(url))
    with pytest.raises(UserError, match="in use by"):
        claim.result()
    monkeypatch.setattr(leases, "_EXPIRY_SECONDS", 0.2)
    Mirror(url).claim(own, START, Lease(own.id))
    theirs.renew(Store(url))
    assert Mirror(url).run() == own and theirs.name not in Store(url).names()


def test_of_jobs_that_claim_a_mirror_at_once_one_gets_it(url, monkeypatch):
    monkeypatch.setattr(leases, "_POLL_SECONDS", 0.05)
    runs = [Identity.new() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        # Each stands for a job in a process that is alive, and is not this one.
        alive = {"pid": 1, "started": leases.psutil.Process(1).create_time()}
        claims = [pool.submit(Mirror(url).claim, own, START, Lease(own.id, **alive)) for own in runs]
    assert [own for own, claim in zip(runs, claims, strict=True) if not claim.exception()] == [Mirror(url).run()]


def test_a_mirror_that_appears_late_is_not_overwritten(exact, a, mirror_of_a):
    late = f"{mirror_of_a}-late"
    store, path = fsspec.url_to_fs(late, skip_instance_cache=True, use_listings_cache=False)
    with Command(*exact, "epochs=500", "val.every_epochs=500", "run_dir=b", f"save.mirror={late}") as job:
        job.wait_until(lambda: len(rows(B)) > 0)
        job.signal_group(signal.SIGSTOP)
        store.rm(path, recursive=True)
        store.makedirs(f"{path}/checkpoints", exist_ok=True)
        for name in snapshot(mirror_of_a):
            store.pipe(path + name, store.cat(path.removesuffix("-late") + name))
        job.signal_group(signal.SIGCONT)
        job.signal_group(signal.SIGTERM)
        output = job.wait().output
    assert snapshot(late) == snapshot(mirror_of_a) and f"holds a run, {a.id}, which run {run_in(B).id}" in output


@pytest.mark.parametrize("moved", ["*", "[ls]*"], ids=["all", "all but the best"])
def test_a_run_whose_checkpoints_were_moved_away_keeps_its_records(exact, b, moved):
    run("train", "resume=b", "stop_at_step=6")
    for path in (B / "checkpoints").glob(moved):
        path.rename(path.name)
    assert "no longer in" in refused(*exact, "resume=auto", "run_dir=b", untouched=[B])
    refused(*exact, "run_dir=b", untouched=[B])


def test_a_mirror_brings_back_checkpoints_that_were_moved_away(exact, unbroken, mirror_of_a):
    shutil.rmtree(A / "checkpoints")
    run(*exact, "resume=auto", "run_dir=a", f"save.mirror={mirror_of_a}")
    assert differences(A, unbroken) == []


def test_a_run_that_died_before_its_first_checkpoint_starts_again(exact, url):
    command = (*exact, "batch_size=1", "epochs=1", "resume=auto", "run_dir=a", f"save.mirror={url}")
    run(*command, *fault("Trouble", what="die", where="step", rank=0, nth=12), expect=1)
    first = run_in(A)
    assert len(rows(A)) == 10 and not CheckpointFolder(A).files()
    run(*command, "stop_at_step=2")
    assert [row["step"] for row in rows(A)] == [1, 2] and run_in(A) == first == Mirror(url).run()


def test_a_live_run_does_not_write_into_the_run_that_took_its_folders_name(exact, a):
    with Command(*exact, "epochs=500", "val.every_epochs=500", "run_dir=b") as job:
        job.wait_until(lambda: len(rows(B)) > 0)
        B.rename("moved")
        Path(shutil.copytree(A, "copy")).rename(B)
        outcome = job.wait()
    assert outcome.code == 2 and a.id in outcome.output and snapshot(B) == snapshot(A)


def test_another_runs_checkpoint_is_not_resumed_in_this_folder(a, b):
    shutil.copy(A / "checkpoints/step-0000008.ckpt", B / "checkpoints")
    output = refused("train", "resume=b", untouched=[B])
    assert a.id in output and b.id in output


def test_a_checkpoint_among_the_users_files_is_resumed_elsewhere(b):
    (project := Path("project/checkpoints")).mkdir(parents=True)
    shutil.copy(B / "checkpoints/last.ckpt", project)
    Path("project/config.yaml").write_text("mine")
    before = snapshot("project")
    run("train", "resume=project/checkpoints/last.ckpt", "stop_at_step=3")
    assert snapshot("project") == before


COMMANDS = {
    "train": ["config.yaml", "report.html", "system.jsonl", "metrics.csv", "run.json", "checkpoints/last.ckpt"],
    "eval": ["report.html", "metrics.json", "predictions.json", "label_issues.csv", "failures/index.html"],
    "compare": ["comparison.json"],
    "predict": ["predictions.json", "images.json", "uncertain.csv", "pictures/cat.jpg"],
    "check": ["check.json", "check_samples.jpg"],
    "doctor": ["doctor.json"],
}


@pytest.fixture
def command(exact, shapes, unbroken):
    return {
        "train": (*exact, "resume=auto"),
        "eval": ("eval", f"checkpoint={unbroken}"),
        "compare": ("compare", f"runs=[{unbroken},{unbroken}/checkpoints/last.ckpt]"),
        "predict": ("predict", f"checkpoint={unbroken}", f"source={shapes}/val"),
        "check": ("check", f"data.root={shapes}"),
        "doctor": ("doctor",),
        "export": ("export", f"checkpoint={unbroken}"),
        "convert": ("convert", f"data.root={shapes}", "to=yolo"),
    }.get


def users_file(name):
    (path := Path("mine", name)).parent.mkdir(parents=True)
    path.write_text('{\n  "classes": ["the user\'s own"]\n}')
    return path


@pytest.mark.parametrize(("name", "file"), [(name, file) for name, files in COMMANDS.items() for file in files])
def test_a_file_of_the_users_in_run_dir_is_not_replaced(command, name, file):
    users_file(file)
    assert file.partition("/")[0] in refused(*command(name), "run_dir=mine", untouched=["mine"])


@pytest.mark.parametrize("name", ["eval", "predict", "check", "doctor"])
def test_no_other_command_writes_into_a_run_folder(command, a, name):
    assert a.id in refused(*command(name), "run_dir=a", untouched=[A])


@pytest.mark.parametrize(
    ("name", "file", "output"),
    [
        ("export", "m.safetensors", "m.safetensors"),
        ("check", "a.json", "a.json"),
        ("check", "a_samples.jpg", "a.json"),
        ("doctor", "a.json", "a.json"),
        ("convert", "notes.txt", ""),
        ("convert", "notes.txt", "notes.txt"),
    ],
)
def test_a_file_of_the_users_at_output_is_not_replaced(command, name, file, output):
    users_file(file)
    refused(*command(name), f"output=mine/{output}", untouched=["mine"])


def test_other_files_in_run_dir_stay_and_check_replaces_its_own_report(command):
    log, partial = users_file("slurm-1.out"), Path("mine/.draft.1.partial")
    partial.write_text("mine")
    for name in ("check", "check", "train"):
        run(*command(name), "run_dir=mine")
    assert "the user's own" in log.read_text() and partial.read_text() == "mine"


def test_an_export_names_no_path_of_the_training_machine(tiny, shapes, tmp_path):
    shutil.copytree(shapes, "private/data")
    settings = "data.root=private/data", "run_dir=private/run", "save.mirror=private/mirror", "stop_at_step=1"
    run(*tiny, *settings, *fault("StopAt", step=1))
    run("export", "checkpoint=private/run", "output=model.safetensors")
    with safetensors.safe_open("model.safetensors", "pt") as file:
        assert '"/' not in file.metadata()["detfit"].replace("file://", "") and "private" not in str(file.metadata())
    assert "data.root" in run("eval", "checkpoint=model.safetensors", expect=2).output
    run("eval", "checkpoint=model.safetensors", "data.root=private/data")


def test_a_finished_run_on_other_data_is_not_this_commands_result(exact, a, mirror_of_a):
    write_shapes(Path("other"), train=5, val=3)
    command = (*exact, "data.root=other", "resume=auto")
    assert "not the one" in refused(*command, "run_dir=new", f"save.mirror={mirror_of_a}", untouched=[mirror_of_a])
    assert "not the one" in refused(*command, "run_dir=a", untouched=[A])
    assert not (Path("new") / ".detfit").exists()


def test_a_mirror_that_was_moved_is_the_one_that_is_written_to(b):
    run("train", "resume=b", "stop_at_step=3", "save.mirror=first")
    moved = Path("first").rename("moved").absolute()
    run("train", "resume=moved")
    assert Mirror(f"file://{moved}").position().step == 8 and not Path("first").exists()


def test_a_finished_run_restores_the_checkpoints_that_its_mirror_has_lost(a):
    run("train", "resume=a", "save.mirror=mirror")
    whole = snapshot("mirror")
    shutil.rmtree("mirror/checkpoints")
    run("train", "resume=a", "save.mirror=mirror")
    assert snapshot("mirror") == whole


def test_predict_names_an_output_folder_that_it_leaves_out(command, shapes):
    for day in ("day1", "day2"):
        shutil.copytree(shapes / "val", f"photos/{day}")
    assert "left out" not in run(*command("predict"), "source=photos", "run_dir=photos/out").output
    assert "are left out: out." in run(*command("predict"), "source=photos").output
