from hypothesis import given
from hypothesis import strategies as st

from napari_fedcell.utils.naming import find_unused_name


@given(name=st.text(), used_count=st.integers(0, 5))
def test_the_first_unused_name_is_chosen(name, used_count):
    candidates = [name, *(f"{name}-{number}" for number in range(2, 8))]
    assert find_unused_name(name, candidates[:used_count].__contains__) == candidates[used_count]


def test_a_gap_in_a_custom_pattern_is_filled():
    assert find_unused_name("1", {"1", "2", "4"}.__contains__, "{number}") == "3"
