"""Resumable downloads that get their final name only after validation."""

import hashlib
import logging
import re
from collections.abc import Callable
from pathlib import Path

import httpx

from napari_fedcell.errors import FedcellError, InvalidContentError
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress
from napari_fedcell.utils.storage import acquire_file_lock, retry_with_backoff

logger = logging.getLogger(__name__)

MAX_DOWNLOAD_BYTES = 2**30
TIMEOUT_SECONDS = 20


def download_file(
    url: str, target: Path, check: Callable[[Path], object], progress: ProgressCallback = ignore_progress
) -> None:
    """Fetch `url` to `target`, unless it exists. `check` raises InvalidContentError for a wrong file.

    After a connection error or a cancellation, the next call resumes from a `.part` file.
    A complete file that `check` could not examine is stored as an `.unchecked` file.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with acquire_file_lock(
            Path(f"{target}.lock"), f"{target.name} is being downloaded in another window."
        ):
            if target.exists():
                return
            unchecked_path = Path(f"{target}.unchecked")
            if not unchecked_path.exists():
                part_path = _download_part_file(url, target, progress)
                retry_with_backoff(lambda: part_path.replace(unchecked_path))
            try:
                check(unchecked_path)
            except InvalidContentError as error:
                unchecked_path.unlink()
                raise FedcellError(f"{url} sent a damaged file, or not the requested one.") from error
            retry_with_backoff(lambda: unchecked_path.replace(target))
    except httpx.HTTPStatusError as error:
        raise FedcellError(f"{url} answered with error {error.response.status_code}.") from error
    except httpx.HTTPError as error:
        raise FedcellError(f"The download of {url} failed ({error}). The next try resumes it.") from error


def _download_part_file(url: str, target: Path, progress: ProgressCallback) -> Path:
    """Complete the part file and return its path, which contains a digest of the remote version."""
    part_path = next(target.parent.glob(f"{target.name}.*.part"), None)
    resume_offset = part_path.stat().st_size if part_path else 0
    logger.info("Downloading %s from byte %d", target.name, resume_offset)
    headers = {"Accept-Encoding": "identity"} | (
        {"Range": f"bytes={resume_offset}-"} if resume_offset else {}
    )
    with httpx.stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
    ) as response:
        if response.status_code != httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE or not resume_offset:
            response.raise_for_status()
        start, total_bytes = _parse_content_range(response)
        current_part_path = target.with_name(
            f"{target.name}.{_compute_version_digest(response, total_bytes)}.part"
        )
        if not resume_offset or (current_part_path == part_path and start == resume_offset):
            if part_path and not resume_offset:
                part_path.unlink()
            _append_response(response, current_part_path, total_bytes, f"Downloading {target.name}", progress)
            return current_part_path
    # The remote file has changed, or the host does not support range requests.
    if part_path:
        part_path.unlink()
    return _download_part_file(url, target, progress)


def _parse_content_range(response: httpx.Response) -> tuple[int, int]:
    """The response's byte offset in the file, and the file's size (0 if unknown)."""
    if match := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", "")):
        return int(match[1]), int(match[2])
    return 0, int(response.headers.get("Content-Length", 0))


def _compute_version_digest(response: httpx.Response, total_bytes: int) -> str:
    validators = (response.headers.get("ETag"), response.headers.get("Last-Modified"), total_bytes)
    return hashlib.sha256(repr(validators).encode()).hexdigest()[:16]


def _append_response(
    response: httpx.Response, part_path: Path, total_bytes: int, message: str, progress: ProgressCallback
) -> None:
    with part_path.open("ab") as file:
        for chunk in response.iter_bytes():
            if max(total_bytes, file.tell()) > MAX_DOWNLOAD_BYTES:
                file.truncate(0)
                raise FedcellError(
                    f"{response.url} sends more than the limit of {MAX_DOWNLOAD_BYTES >> 20} MB."
                )
            file.write(chunk)
            progress(Progress(file.tell(), total_bytes, message))
