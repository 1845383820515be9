"""The archives in tests/stored, which hold the files that each release has written."""

import getpass
import json
import shutil
import socket
from pathlib import Path

ARCHIVE_DIRECTORY = Path(__file__).with_name("stored")
RELEASES = sorted(
    (path.stem for path in ARCHIVE_DIRECTORY.glob("*.zip")), key=lambda name: list(map(int, name.split(".")))
)
ROOT_PLACEHOLDER = b"{ARCHIVE_ROOT}"


def pack_archive(directory, release):
    """Archive `directory`, whose own path becomes a placeholder in the records."""
    _replace_in_records(directory, _encode_path(directory), ROOT_PLACEHOLDER)
    local_names = [directory.parent.name, str(ARCHIVE_DIRECTORY.parents[1]), f"/{getpass.getuser()}/"]
    local_names.append(f'"{socket.gethostname()}"')
    for path in filter(Path.is_file, directory.rglob("*")):
        assert not [name for name in local_names if name.encode() in path.read_bytes()], path
    shutil.make_archive(str(ARCHIVE_DIRECTORY / release), "zip", directory)


def unpack_archive(release, directory):
    shutil.unpack_archive(ARCHIVE_DIRECTORY / f"{release}.zip", directory)
    _replace_in_records(directory, ROOT_PLACEHOLDER, _encode_path(directory))


def _encode_path(path):
    return json.dumps(str(path.resolve()))[1:-1].encode()


def _replace_in_records(directory, old, new):
    for path in directory.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(old, new))
