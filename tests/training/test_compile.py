import pytest
import torch

import detfit
from check_compile import RECIPE, compare
from detfit.config.compose import compose
from detfit.config.inherit import inherit
from detfit.models.compiling import compilation, compile_layers
from tests.user_code.plugins import Branching


def test_it_agrees_with_eager_on_two_ranks_and_across_a_resume_and_compiles_each_bucket_once(tiny, tmp_path):
    """Traces the layers without generating kernels, which takes minutes. tools/check_compile.py does both."""
    two_layers = (
        *(setting for setting in tiny if not setting.startswith("backbone.")),
        "+backbone._target_=tests.user_code.plugins.Convs",
    )
    found = compare(tmp_path, *two_layers, *RECIPE, backend="eager")
    assert found["same names"] and found["difference"] < 1e-3
    assert min(found["graphs"]) > 5 and found["steps that compiled for a known shape"] == [[], []]


@pytest.mark.parametrize(("at_first", "buckets"), [(True, 6), (False, None)])
def test_a_resume_may_change_compile_and_keeps_the_padding(at_first, buckets):
    stored = compose([f"compile={at_first}"]).config.plain()
    config = inherit(compose([f"compile={not at_first}"]), stored, ["compile"], "train")
    assert (config.compile, config.size_buckets) == (not at_first, buckets)


def test_a_failure_to_compile_names_the_way_out():
    def no_compiler(*_):
        raise FileNotFoundError("g++")

    with pytest.raises(detfit.UserError, match=r"g\+\+.*compile=false"), compilation(True):
        torch.compile(lambda values: values + 1, backend=no_compiler)(torch.ones(1))


def test_a_model_with_nothing_to_compile_is_told_how_to_offer_some():
    with pytest.raises(detfit.UserError, match="layers_to_compile"):
        compile_layers(Branching(), few_sizes=True, exact=False)
