"""Drive a real napari window as a user does, with Qt's own mouse and key events."""

import os
import sys
import time
from contextlib import contextmanager
from itertools import pairwise

import napari
import numpy as np
import pytest
from napari import settings
from qtpy.QtCore import QEvent, QEventLoop, QPointF, Qt, QTimer
from qtpy.QtGui import QMouseEvent
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication
from superqt import QCollapsible

from napari_fedcell.widgets.common.cell_layer import list_cell_layers
from napari_fedcell.widgets.common.controls import open_panel
from napari_fedcell.widgets.common.jobs import JobBar

# Other tests train in this process, and Triton crashes when it is loaded beside Mesa's OpenGL.
sys.modules.setdefault("triton", None)

LEFT_BUTTON = Qt.MouseButton.LeftButton
NO_BUTTON = Qt.MouseButton.NoButton
NO_MODIFIER = Qt.KeyboardModifier.NoModifier


def run_event_loop(milliseconds):
    """Run the event loop. QTest.qWait would hold the GIL and starve the workers."""
    loop = QEventLoop()
    QTimer.singleShot(milliseconds, loop.quit)
    loop.exec()


def wait_until(condition, timeout_seconds=600):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"condition is false after {timeout_seconds} s"
        run_event_loop(10)


class ViewerDriver:
    def __init__(self, viewer):
        self.viewer = viewer
        self.window = viewer.window._qt_window
        self.canvas = viewer.window._qt_viewer.canvas
        self.window.resize(1366, 740)

    def open_panel(self, name):
        panel = open_panel(self.viewer, name)
        run_event_loop(20)
        return panel

    def is_idle(self):
        has_busy_job = any(bar.is_busy for bar in self.window.findChildren(JobBar))
        return not has_busy_job and not any(cells.is_measuring for cells in list_cell_layers(self.viewer))

    def wait_until_idle(self):
        """Wait until every job has finished and has started no further job."""
        while True:
            bars = self.window.findChildren(JobBar)  # too slow to repeat while a job is timed
            wait_until(lambda bars=bars: not any(bar.is_busy for bar in bars) and self.is_idle())
            run_event_loop(25)
            if self.is_idle():
                return

    def expand_sections(self, panel):
        for section in panel.findChildren(QCollapsible):
            self.click_button(section.toggleButton())

    def click_button(self, button, *, wait=True):
        assert button.isVisible(), f"'{button.text()}' is hidden"
        assert button.isEnabled(), f"'{button.text()}' is disabled"
        QTest.mouseClick(button, LEFT_BUTTON)
        if wait:
            self.wait_until_idle()

    def select_item(self, box, text):
        """Choose the entry of a drop-down list that starts with `text`."""
        index = box.findText(text, Qt.MatchFlag.MatchStartsWith)
        assert index >= 0, [box.itemText(i) for i in range(box.count())]
        assert box.isVisible(), [box.itemText(i) for i in range(box.count())]
        box.setCurrentIndex(index)
        box.activated.emit(index)
        self.wait_until_idle()

    def press_key(self, key, modifier=NO_MODIFIER, *, wait=True):
        self.canvas.native.setFocus()
        QTest.keyClick(self.canvas.native, key, modifier)
        if wait:
            self.wait_until_idle()

    def drag_mouse(self, layer, points, *, wait=True):
        """Press at the first of these (y, x) pixels of a layer, move through the others, and release."""
        points = np.array(points, float)
        positions = [self._map_to_canvas(layer, point) for point in points[:1]]
        positions += [
            self._map_to_canvas(layer, point_on_line)
            for ends in pairwise(points)
            for point_on_line in np.linspace(*ends, 3)[1:]
        ]
        self._send_mouse_event(QEvent.Type.MouseButtonPress, positions[0], LEFT_BUTTON, LEFT_BUTTON)
        for position in positions[1:]:
            run_event_loop(20)  # napari drops moves that come faster than it draws
            self._send_mouse_event(QEvent.Type.MouseMove, position, NO_BUTTON, LEFT_BUTTON)
        run_event_loop(20)
        self._send_mouse_event(QEvent.Type.MouseButtonRelease, positions[-1], LEFT_BUTTON, NO_BUTTON)
        if wait:
            self.wait_until_idle()

    def click_canvas(self, layer, point):
        self.drag_mouse(layer, [point])

    def _map_to_canvas(self, layer, point):
        y, x = layer.data_to_world([0] * (layer.ndim - 2) + list(point))[-2:]
        transform = self.canvas.view.scene.node_transform(self.canvas._scene_canvas.scene)
        return QPointF(*transform.map([x, y])[:2])

    def _send_mouse_event(self, event_type, position, button, buttons):
        target = self.canvas.native
        QApplication.sendEvent(
            target,
            QMouseEvent(event_type, position, target.mapToGlobal(position), button, buttons, NO_MODIFIER),
        )


@contextmanager
def open_viewer_driver(monkeypatch):
    """Yield a driver of a new window, without modifying the developer's napari settings."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        pytest.skip("needs a display, such as xvfb-run's")
    monkeypatch.setattr(settings, "_SETTINGS", settings.NapariSettings(config_path=None))
    driver = ViewerDriver(napari.Viewer())
    try:
        yield driver
    finally:
        driver.viewer.close()
        run_event_loop(20)


class EventLoopLatencyMeter:
    """Times the gaps between the ticks of a timer on the main thread."""

    def __init__(self, milliseconds):
        self.ticks = []
        self._record_tick()
        self._timer = QTimer(interval=milliseconds, timerType=Qt.TimerType.PreciseTimer)
        self._timer.timeout.connect(self._record_tick)
        self._timer.start()

    def stop(self):
        """The longest gap in seconds, by the clock and by the main thread's own CPU time."""
        self._timer.stop()
        self._record_tick()
        return np.diff(self.ticks, axis=0).max(axis=0)

    def _record_tick(self):
        self.ticks.append((time.perf_counter(), time.thread_time()))


def find_centre_pixel(labels, label):
    """The pixel of a cell that is nearest to its centre."""
    pixels = np.argwhere(labels == label)
    return pixels[np.linalg.norm(pixels - pixels.mean(axis=0), axis=1).argmin()]
