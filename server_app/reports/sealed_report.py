"""The checksum at the end of report.html. It is the page's own, so that writing a report changes nothing else."""

from pathlib import Path
from tempfile import TemporaryDirectory

from can_flower.storage.files import BLANK, with_checksum, write_atomically
from server_app.reports.report import write_report
from server_app.runs.directory import RunDirectory
from server_app.runs.transactions import REPORT

SEAL = f"<!-- {BLANK} -->\n".encode()


def sealed(page: bytes) -> bytes:
    return with_checksum(page + SEAL)


def has_seal(page: bytes) -> bool:
    return page[-len(SEAL) :].startswith(b"<!-- sha256:")


def is_intact(page: bytes) -> bool:
    return sealed(page[: -len(SEAL)]) == page


def seal_report(run: RunDirectory) -> None:
    """Seal the page that the last task left, unless it has a seal."""
    path = run.path / REPORT
    if path.exists() and not has_seal(page := path.read_bytes()):
        write_atomically(path, sealed(page))


def write_sealed_report(run: RunDirectory, target: Path) -> None:
    with TemporaryDirectory() as folder:
        write_atomically(target, sealed(write_report(run, Path(folder, REPORT)).read_bytes()))
