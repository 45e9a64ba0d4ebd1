"""The fuzz targets, on their seeds and on what `make fuzz` has found."""

import pytest

from tests.fuzz import targets
from tests.fuzz.cases import CASES


@pytest.mark.parametrize(("name", "number"), [(name, number) for name in CASES for number in range(len(CASES[name]))])
def test_parser_invariants_hold(name, number):
    getattr(targets, f"check_{name}")(CASES[name][number])
