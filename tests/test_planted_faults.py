import pytest

from tests.planted_faults import FAULTS, ROOT


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_each_fault_still_has_its_one_place_in_the_code(fault):
    assert (ROOT / "dplib" / fault.file).read_text().count(fault.sound) == 1
