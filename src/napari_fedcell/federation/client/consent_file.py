"""The consent sheet as a text file that an institution can sign."""

from datetime import date
from pathlib import Path

from napari_fedcell import __version__
from napari_fedcell.utils.storage import write_bytes
from napari_fedcell.utils.text import escape_surrogates

SIGNATURE_FIELDS = ("Institution", "Name and role", "Date", "Signature")


def save_consent_form(path: Path, consent_form: str) -> None:
    paragraphs = [
        f"Consent to train in a federation (napari-fedcell {__version__}, {date.today()})",
        consent_form,
        *(f"{field}: {'_' * 40}" for field in SIGNATURE_FIELDS),
    ]
    write_bytes(path, escape_surrogates("\n\n".join(paragraphs) + "\n").encode())
