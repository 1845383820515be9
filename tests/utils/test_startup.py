"""The shortcuts at the start of a command."""

import subprocess
import sys

from napari_fedcell.utils.startup import import_without

COLLECTION_SCRIPT = """
import gc, weakref
from napari_fedcell.utils.startup import freeze_imported_objects

class Node:
    pass

freeze_imported_objects()
import fractions
gc.collect()
node = Node()
node.parent = node
reference = weakref.ref(node)
gc.collect()
del node
gc.collect()
print(any(item is fractions.Fraction for item in gc.get_objects()), reference() is None)
"""


def test_imported_objects_are_frozen_and_later_cycles_are_collected():
    output = subprocess.check_output([sys.executable, "-c", COLLECTION_SCRIPT], text=True)
    assert output.split() == ["False", "True"]


def test_a_package_is_hidden_only_during_the_import(tmp_path, monkeypatch):
    (tmp_path / "optional_part.py").write_text("VALUE = 1")
    (tmp_path / "eager_library.py").write_text(
        "try:\n    import optional_part\nexcept ImportError:\n    optional_part = None"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import_without("eager_library", ["optional_part", "pytest"])
    assert sys.modules.pop("eager_library").optional_part is None
    assert "pytest" in sys.modules
    assert __import__("optional_part").VALUE == 1
