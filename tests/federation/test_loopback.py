import subprocess
import sys

import psutil
import pytest
from federation_harness import create_tiny_model, has_process_exited, wait_until

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.loopback import run_loopback_federation
from napari_fedcell.federation.server.history import RoundHistory

pytestmark = pytest.mark.process


@pytest.mark.process
def test_two_real_labs_train_and_no_process_is_left(site, tmp_path):
    initial_children = psutil.Process().children()
    events = []
    labs = {"a": site, "b": site}
    model = run_loopback_federation(
        create_tiny_model(), labs, tmp_path, rounds=2, local_epochs=1, progress=events.append
    )

    rounds = RoundHistory(tmp_path / "server" / "rounds").rounds
    assert model.digest == rounds[2].model != rounds[0].model
    assert [(list(record.labs), sorted(record.scores)) for record in rounds[1:]] == [
        (["a", "b"], ["a", "b"])
    ] * 2
    assert events[-1].done == events[-1].total
    assert psutil.Process().children() == initial_children


@pytest.mark.process
def test_a_lab_that_cannot_start_ends_the_federation_by_name(tmp_path):
    empty_directory = tmp_path / "empty"
    empty_directory.mkdir()
    with pytest.raises(FedcellError, match=r"^unlabelled: .*empty"):
        run_loopback_federation(
            create_tiny_model(), {"unlabelled": empty_directory}, tmp_path, rounds=1, local_epochs=1
        )


@pytest.mark.process
def test_no_server_outlives_the_program_that_started_it(tmp_path):
    code = (
        "import sys, pathlib; from napari_fedcell.federation.server.process import ServerProcess\n"
        "directory = pathlib.Path(sys.argv[1])\n"
        "with ServerProcess(directory / 'state', '--port', 0, log=directory / 'log') as server:\n"
        "    print(server.process.pid, flush=True); server.process.wait()"
    )
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdout=subprocess.PIPE) as parent:
        server = int(parent.stdout.readline())
        parent.kill()
    assert wait_until(lambda: has_process_exited(server))
