"""tox runs widget tests under each Qt binding."""

import qtpy
from pytestqt.qt_compat import qt_api


def test_the_panels_use_the_binding_that_pytest_qt_selected(qtbot):
    assert qt_api.pytest_qt_api == qtpy.API
