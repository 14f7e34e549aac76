import pytest

from detfit.patching import replaced


class Library:
    inherited = "of the class"

    def __init__(self):
        self.own = "of the object"


def test_attributes_come_back_after_an_error_and_one_that_is_gone_changes_nothing():
    library = Library()
    with pytest.raises(KeyError), replaced(library, own=1, inherited=2):
        assert (library.own, library.inherited) == (1, 2)
        raise KeyError
    with pytest.raises(AttributeError), replaced(library, own=1, renamed=2):
        pass
    assert vars(library) == {"own": "of the object"}
