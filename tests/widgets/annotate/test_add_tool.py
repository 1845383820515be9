import numpy as np
from synchronous_jobs import SynchronousJobRunner
from viewer_driving import find_centre_pixel, wait_until

from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.prompts import Prompt
from napari_fedcell.annotation.records import AnnotationStatus
from napari_fedcell.widgets.annotate.proposal_controller import ProposalController


class InterruptedJobRunner(SynchronousJobRunner):
    """Calls `interrupt` once, between the work of the first job and its callback."""

    def __init__(self, interrupt):
        super().__init__()
        self._pending = [interrupt]

    def start_job(self, work, on_done, **options):
        def finish_job(result):
            if self._pending:
                self._pending.pop()()
            on_done(result)

        super().start_job(work, finish_job, **options)


def test_a_cell_drawn_during_the_job_is_not_overwritten(controller):
    jobs = InterruptedJobRunner(lambda: controller.session.cell_layer.labels.fill(1))
    edits = []
    proposals = ProposalController(jobs, edits.extend)
    proposals.attach_session(controller.session)
    proposals.submit_prompt(Prompt(np.array([(60, 60)])), "starter", 24)
    assert edits == []
    assert "already a cell" in jobs.message


def test_a_proposal_is_not_applied_to_the_next_image(controller):
    edits = []
    proposals = ProposalController(
        InterruptedJobRunner(lambda: proposals.attach_session(controller.session)), edits.extend
    )
    proposals.attach_session(controller.session)
    proposals.submit_prompt(Prompt(np.array([(60, 60)])), "starter", 24)
    assert edits == []


def test_clicks_add_cells_that_are_refined_saved_and_undone(driver, image_directory):
    panel = driver.open_panel("Annotate and train")
    panel.diameter_box.setValue(24)
    panel.open_directory(image_directory)
    driver.wait_until_idle()
    session = panel.controller.session
    layer = session.cell_layer.layer
    assert layer.contour
    predicted = layer.data.copy()
    cells = np.argsort(np.bincount(predicted.ravel())[1:])[-2:] + 1
    centres = [find_centre_pixel(predicted, cell) for cell in cells]
    layer.data_setitem(np.nonzero(np.isin(predicted, cells)), 0)
    remaining = layer.data.copy()

    driver.press_key("c", wait=False)
    for centre in centres:  # both are queued behind the warm-up
        driver.drag_mouse(layer, [centre], wait=False)
    driver.wait_until_idle()
    clicked = layer.data.copy()
    for cell, centre in zip(cells, centres, strict=True):
        mask = clicked == clicked[tuple(centre)]
        assert (mask & (predicted == cell)).sum() > 0.6 * (mask | (predicted == cell)).sum()
    np.testing.assert_array_equal(clicked[remaining > 0], remaining[remaining > 0])

    driver.drag_mouse(layer, [centres[0] - 4, centres[0] + 4])
    assert 30 < (layer.data == clicked[tuple(centres[0])]).sum() < 100
    wait_until(lambda: panel.controller.writer.is_saved)
    saved = Project(image_directory).load_annotation(session.plane_key, session.image)
    np.testing.assert_array_equal(saved.labels > 0, layer.data > 0)
    driver.click_button(panel.tools.undo_button)
    np.testing.assert_array_equal(layer.data, clicked)

    driver.viewer.dims.ndisplay = 3  # napari raises here for an empty 2D vectors layer
    driver.window.grab()
    driver.viewer.dims.ndisplay = 2

    driver.expand_sections(panel)
    driver.select_item(panel.flow_selector.combo_box, "Flows")
    first_flows = panel.flow_selector.layer
    layer.data_setitem(np.nonzero(clicked == clicked[tuple(centres[1])]), 0)
    panel.tools.add_requested.emit(Prompt(np.array([centres[1]])))
    panel.finish_button.click()  # before the proposal's job has ended
    driver.wait_until_idle()
    saved = Project(image_directory).load_annotation(session.plane_key, session.image)
    assert saved.status == AnnotationStatus.FINISHED
    assert saved.labels[tuple(centres[1])]
    assert first_flows not in driver.viewer.layers
    assert not np.array_equal(panel.flow_selector.layer.data, first_flows.data)
