from napari_fedcell.analysis.replicates import get_level_key


def test_doses_are_in_numeric_order_in_any_notation():
    expected = ["0,125 µM", "0,25 µM", "0.5", "12,5 µM", "200", "1,500", "2 000 nM", "3e4", "untreated"]
    assert sorted(set(expected), key=get_level_key) == expected
