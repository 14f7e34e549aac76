import pytest

from tests.tasks.semantic.scenes import TINY, write_scenes


@pytest.fixture(scope="session")
def scenes(made_once):
    return made_once("scenes", write_scenes)


@pytest.fixture(scope="session")
def segmenting(scenes):
    """The start of a command that trains a tiny segmenter for two epochs of four steps."""
    return ("train", *TINY, f"data.root={scenes}")


@pytest.fixture(scope="session")
def segmenter(segmenting, made_once):
    """The folder of a finished run whose model tells the classes apart."""
    from harness import run  # xdist's controller need not wait for torch

    recipe = "epochs=15", "optim.lr=1e-2", "val.every_epochs=15"
    return made_once("segmenter", lambda run_dir: run(*segmenting, *recipe, f"run_dir={run_dir}"))
