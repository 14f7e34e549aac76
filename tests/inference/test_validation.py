import threading
from types import SimpleNamespace

import pytest

from detfit.inference import validation
from detfit.loading.batches import RankBatch
from detfit.structures.geometry import Resize
from tests.helpers import CLASSES, load, tiny_config


@pytest.fixture
def part(shapes):
    context = SimpleNamespace(rank=0, topology=SimpleNamespace(ranks=1))
    return validation.Validation(load(shapes), "val", CLASSES, Resize("longest", 64), tiny_config(), context)


def test_masks_are_encoded_while_the_next_batch_is_predicted_and_no_more_pile_up(part, monkeypatch):
    predicted, encoded = threading.Event(), []
    monkeypatch.setattr(validation.RowCollector, "add", lambda *_: encoded.append(predicted.wait(10)) or {})
    part.add(RankBatch(), [])
    predicted.set()
    part.add(RankBatch(), [])
    assert encoded[0] is True


def test_a_failure_in_the_encoding_is_raised(part, monkeypatch):
    monkeypatch.setattr(validation.RowCollector, "add", lambda *_: 1 / 0)
    part.add(RankBatch(), [])
    with pytest.raises(ZeroDivisionError):
        part.add(RankBatch(), [])
