import pytest

from napari_fedcell.errors import FedcellError
from napari_fedcell.utils.settings_files import read_toml


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [("rounds =\xa05", r"Line 2 has the character U\+00A0"), ("rounds = 0,5 # a\xa0b", "decimal points")],
)
def test_a_no_break_space_is_named_only_where_it_is_invalid(tmp_path, line, expected_message):
    (tmp_path / "plan.toml").write_text(f'operator = "Dr\xa0Li"\n{line}\n', "utf-8")
    with pytest.raises(FedcellError, match=expected_message):
        read_toml(tmp_path / "plan.toml", "plan")
