"""Diagnostics for common failures of napari, the GPU and the connection to a federation."""

import platform
import shutil
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from importlib import metadata

import httpx

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client.connection import ServerConnection
from napari_fedcell.federation.client.state import Membership
from napari_fedcell.models.store import get_default_model_name, load_model
from napari_fedcell.utils.extras import format_install_command, has_display
from napari_fedcell.utils.logs import get_log_path
from napari_fedcell.utils.storage import get_data_directory, is_writable
from napari_fedcell.utils.text import sanitise_text

OPENCV_PACKAGES = (
    "opencv-python-headless",
    "opencv-contrib-python-headless",
    "opencv-python",
    "opencv-contrib-python",
)
QT_BINDINGS = ("PyQt6", "PySide6", "PyQt5", "PySide2")
QT_LIBRARIES = "libegl1 libgl1 libxcb-cursor0 libqt6gui6"  # the last depends on all the others that Qt needs
PROBE_TIMEOUT_SECONDS = 180
MIN_FREE_BYTES = 10**9


class Severity(StrEnum):
    OK = "ok"
    NOTE = "note"
    PROBLEM = "problem"


@dataclass(frozen=True)
class DiagnosticResult:
    topic: str
    severity: Severity
    message: str


def run_diagnostics(invite: str = "") -> Iterator[DiagnosticResult]:
    """Only the lab's own server is contacted, and an invite stays unused."""
    for check in (check_files, check_opencv, check_segmentation, check_torch, check_qt, check_proxy):
        yield check()
    yield check_server(invite)
    yield DiagnosticResult("Log", Severity.OK, f"When you report a problem, attach {get_log_path()}")


def check_files() -> DiagnosticResult:
    data_directory = get_data_directory()
    try:
        data_directory.mkdir(parents=True, exist_ok=True)
        if not is_writable(data_directory):
            raise PermissionError(f"{data_directory} is read-only")
        name = get_default_model_name()
        load_model(name)
    except OSError as error:
        return DiagnosticResult(
            "Files", Severity.PROBLEM, f"{error}. Set FEDCELL_HOME to a directory that you can write to."
        )
    except FedcellError as error:
        return DiagnosticResult("Files", Severity.PROBLEM, str(error))
    if (free_bytes := shutil.disk_usage(data_directory).free) < MIN_FREE_BYTES:
        return DiagnosticResult(
            "Files", Severity.PROBLEM, f"The disk of {data_directory} has only {free_bytes // 10**6} MB free."
        )
    return DiagnosticResult(
        "Files", Severity.OK, f"Models and keys are in {data_directory}. The default model is '{name}'."
    )


def check_opencv() -> DiagnosticResult:
    versions = _find_installed_versions(OPENCV_PACKAGES)
    bundles_qt = sys.platform == "linux" and any("headless" not in name for name in versions)
    if len(versions) > 1 or (bundles_qt and _find_installed_versions(QT_BINDINGS)):
        cause = (
            "overwrite each other's files" if len(versions) > 1 else "brings a Qt that clashes with napari's"
        )
        remedy = f"pip uninstall -y {' '.join(versions)}, then pip install {OPENCV_PACKAGES[0]}"
        return DiagnosticResult(
            "OpenCV", Severity.PROBLEM, f"{' and '.join(versions)} {cause}. Run: {remedy}"
        )
    return DiagnosticResult(
        "OpenCV", Severity.OK, ", ".join(f"{name} {version}" for name, version in versions.items())
    )


def check_segmentation() -> DiagnosticResult:
    succeeded, output = _run_probe(
        "from napari_fedcell import segment; from napari_fedcell.io.generated import generate_cells\n"
        "image = generate_cells(0, shape=(128, 128), diameter=24)[0]\n"
        "count = segment(image, 'starter', 24, device='cpu').max(); assert count, 'no cells were found'"
    )
    if not succeeded:
        return DiagnosticResult(
            "Segmenting", Severity.PROBLEM, f"A sample fails ({output}). Reinstall in a new environment."
        )
    return DiagnosticResult(
        "Segmenting", Severity.OK, f"A sample is segmented on this {platform.machine()} processor."
    )


def check_torch() -> DiagnosticResult:
    succeeded, output = _run_probe(
        "import torch; from napari_fedcell.models.devices import select_device\n"
        "device = select_device('auto'); torch.ones(2, device=device).add(1).sum().item()\n"
        "print(torch.__version__, torch.version.cuda, device)"
    )
    source = "https://pytorch.org/get-started/locally"
    if not succeeded:
        return DiagnosticResult(
            "PyTorch", Severity.PROBLEM, f"It does not run ({output}). Reinstall it: {source}"
        )
    version, cuda, device = output.split()
    if device == "cpu" and shutil.which("nvidia-smi"):
        cause = (
            f"this build has no CUDA. Install one that has: {source}"
            if cuda == "None"
            else f"it finds none for CUDA {cuda}. Update the driver, and check CUDA_VISIBLE_DEVICES."
        )
        return DiagnosticResult("PyTorch", Severity.NOTE, f"{version} does not use the NVIDIA card: {cause}")
    return DiagnosticResult("PyTorch", Severity.OK, f"{version} trains on '{device}'.")


def check_qt() -> DiagnosticResult:
    if not _find_installed_versions(("napari",)):
        return DiagnosticResult(
            "napari",
            Severity.NOTE,
            f"It is not installed; the commands need none. {format_install_command('gui')}",
        )
    if not (bindings := _find_installed_versions(QT_BINDINGS)):
        return DiagnosticResult("napari", Severity.PROBLEM, f"It has no Qt. {format_install_command('gui')}")
    if len(bindings) > 1:
        first_binding, *other_bindings = bindings
        return DiagnosticResult(
            "napari",
            Severity.PROBLEM,
            f"It has several Qt bindings. Keep {first_binding}, and run: "
            f"pip uninstall {' '.join(other_bindings)}",
        )
    if not has_display():
        return DiagnosticResult("napari", Severity.NOTE, "There is no display here, so no window can open.")
    succeeded, output = _run_probe(
        "import cv2; from qtpy.QtGui import QOpenGLContext; from qtpy.QtWidgets import QApplication\n"
        "app = QApplication([]); assert QOpenGLContext().create(), 'there is no OpenGL'"
    )
    if not succeeded:
        remedy = (
            f"install Qt's libraries. On Debian or Ubuntu: sudo apt install {QT_LIBRARIES}"
            if sys.platform == "linux"
            else "update the graphics driver"
        )
        return DiagnosticResult(
            "napari", Severity.PROBLEM, f"Qt cannot open a window ({output}). Check the display, or {remedy}"
        )
    return DiagnosticResult("napari", Severity.OK, f"{next(iter(bindings))} opens a window with OpenGL.")


def check_proxy() -> DiagnosticResult:
    proxies = urllib.request.getproxies()
    if not (proxy := proxies.get("https") or proxies.get("all")):
        return DiagnosticResult(
            "Proxy", Severity.OK, "None is set. If your network needs one, set HTTPS_PROXY."
        )
    try:
        url = httpx.URL(proxy if "://" in proxy else f"http://{proxy}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        return DiagnosticResult(
            "Proxy", Severity.PROBLEM, "HTTPS_PROXY or ALL_PROXY must look like http://HOST:PORT."
        )
    host_and_port = url.netloc.decode()  # excludes the password
    return DiagnosticResult("Proxy", Severity.OK, f"HTTPS goes through {host_and_port}.")


def check_server(invite: str) -> DiagnosticResult:
    """The server's error responses name a wrong clock, version or certificate."""
    if not invite and not Membership.has_current():
        return DiagnosticResult(
            "Server", Severity.OK, "This lab is in no federation. To try one: fedcell doctor INVITE"
        )
    try:
        with ServerConnection(Membership.load_or_create(invite)) as connection:
            lab = sanitise_text(connection.fetch_offer().lab)
    except FedcellError as error:
        return DiagnosticResult("Server", Severity.PROBLEM, str(error))
    return DiagnosticResult(
        "Server", Severity.OK, f"{connection.address} knows '{lab}'. Versions and clocks agree."
    )


def _find_installed_versions(names: tuple[str, ...]) -> dict[str, str]:
    return {
        name: distribution.version for name in names for distribution in metadata.distributions(name=name)
    }


def _run_probe(code: str) -> tuple[bool, str]:
    """Run `code` in a subprocess, since a broken library may crash. Return success and output or error."""
    command = [sys.executable, "-P", "-X", "utf8", "-c", code]
    try:
        result = subprocess.run(
            command, capture_output=True, encoding="utf-8", errors="replace", timeout=PROBE_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False, f"timed out after {PROBE_TIMEOUT_SECONDS} s"
    if not result.returncode:
        return True, result.stdout.strip().rpartition("\n")[2]
    lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
    return False, lines[-1] if "Traceback" in result.stderr else lines[0]
