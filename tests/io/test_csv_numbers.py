"""Numbers in a CSV file read back exactly, also across the writer's chunks."""

import numpy as np
import pandas as pd

from napari_fedcell.io.tables import write_table


def test_floats_round_trip(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=20_003) * 10.0 ** rng.integers(-30, 30, 20_003)
    values[:5] = np.nan, np.inf, -np.inf, 0, 3
    table = pd.DataFrame({"label": np.arange(len(values)), "value": values})
    write_table(tmp_path / "a.csv", table)
    assert (tmp_path / "a.csv").read_bytes().startswith(b"label,value\r\n0,\r\n1,inf\r\n2,-inf\r\n3,0.0\r\n")
    restored = pd.read_csv(tmp_path / "a.csv", float_precision="round_trip")
    pd.testing.assert_frame_equal(restored, table, check_exact=True)
