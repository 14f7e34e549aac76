from pathlib import Path

import yaml

from harness import checkpoint, differences, run


def test_with_nothing_typed_an_exact_run_repeats_bit_for_bit(unbroken):
    run("train", f"recipe={unbroken}")
    (again,) = Path("runs").iterdir()
    assert differences(again, unbroken) == []
    assert checkpoint(again)["detfit"]["run"] != checkpoint(unbroken)["detfit"]["run"]


def test_one_change_goes_on_top_and_the_same_command_resumes(unbroken):
    command = ("train", f"recipe={unbroken}", "optim.lr=0.125", "run_dir=run", "resume=auto")
    run(*command, "stop_at_step=1")
    assert "Resuming" in run(*command, "stop_at_step=2").output
    old, new = (yaml.safe_load((folder / "config.yaml").read_text()) for folder in (unbroken, Path("run")))
    assert [key for key in old if old[key] != new[key]] == ["optim", "run_dir", "resume", "stop_at_step"]
    assert new["optim"] == old["optim"] | {"lr": 0.125}
    assert "is no run" in run("train", "recipe=.", expect=2).output
    assert "Remove one of them" in run("train", f"recipe={unbroken}", "resume=run", expect=2).output
