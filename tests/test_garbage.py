import gc

import pytest

from detfit.garbage import collector_paused


def test_the_collector_is_left_as_it_was_found_also_after_an_error():
    with collector_paused():
        with collector_paused():
            assert not gc.isenabled()
        assert not gc.isenabled()
    with pytest.raises(ImportError), collector_paused():
        raise ImportError
    assert gc.isenabled()
