import numpy as np
import pytest

from napari_fedcell.annotation.records import AnnotationStatus
from napari_fedcell.errors import FedcellError
from napari_fedcell.widgets.annotate.tools import Tool, ToolController


def test_merging_takes_two_clicks(controller):
    session = controller.session
    session.cell_layer.labels[10:20, 10:20] = 1
    session.cell_layer.labels[10:20, 20:30] = 2
    tools = ToolController()
    tools.select_tool(Tool.MERGE)
    initial_hint = tools.hint
    assert tools.process_stroke(session, np.array([(15, 25)])) == []
    assert tools.hint != initial_hint
    (edit,) = tools.process_stroke(session, np.array([(15, 15)]))
    assert edit.label == 1
    assert len(edit.indices[0]) == 200
    assert tools.hint == initial_hint


def test_a_drag_adds_a_region_and_a_click_removes_it(controller):
    session = controller.session
    tools = ToolController()
    tools.select_tool(Tool.REGION)
    tools.process_stroke(session, np.array([(30, 40), (-5, 10)]))
    assert session.regions == (((-0.5, 9.5), (-0.5, 40.5), (30.5, 40.5), (30.5, 9.5)),)
    session.set_status(AnnotationStatus.REGIONS)
    with pytest.raises(FedcellError, match="Drag a box"):
        tools.process_stroke(session, np.array([(100, 100)]))
    tools.process_stroke(session, np.array([(20, 20)]))
    assert session.regions == ()
    assert session.status == AnnotationStatus.DRAFT
