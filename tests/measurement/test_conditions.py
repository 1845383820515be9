import pytest

from napari_fedcell.measurement.conditions import choose_reference


@pytest.mark.parametrize(
    ("conditions", "requested", "expected"),
    [
        (["TGFb", "control"], None, "control"),
        (["A", "day1/DMSO"], None, "day1/DMSO"),
        (["Dose10", "dose2"], None, "dose2"),
        (["TGFb", "WT"], "tgfb", "TGFb"),
    ],
)
def test_choose_reference(conditions, requested, expected):
    assert choose_reference(conditions, requested) == expected
