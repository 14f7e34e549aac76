import pytest

from detfit.training.monitor import is_maximised
from tests.helpers import tiny_config

MSE = "+val.metrics.error._target_=torchmetrics.MeanSquaredError"


@pytest.mark.parametrize(
    ("settings", "maximised"),
    [
        (["val.monitor=null"], True),
        (["val.monitor=val/bbox_ap/blossom"], True),
        (["val.monitor=segm_ap/loss"], True),
        (["val.monitor=val/hair_loss/bbox_ap"], True),
        (["val.monitor=val/glossiness"], True),
        (["val.monitor=val/iou/floss"], True),
        (["val.monitor=val/loss"], False),
        (["val.monitor=train/loss_mask"], False),
        (["val.monitor=val/logloss"], False),
        (["val.monitor=error", MSE], False),
        (["val.monitor=val/loss", "val.mode=max"], True),
    ],
)
def test_the_metric_decides_the_direction(settings, maximised):
    assert is_maximised(tiny_config(*settings)) is maximised
