"""Where a deployed site keeps a run's decoded images, and deleting them when no run needs them."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from can_flower.console import say
from can_flower.messages import FEATURE_EXTRACTOR, FROZEN_SUFFIX, MODEL
from client_app.site import process_cache

IMAGES, RECEIVED = "images", "received"
"""In a run's folder: the decoded images, and the bundles that were sent once, with the images' features."""
NETWORKS = "networks"
"""In the state folder: the last run's backbones, until the delivered model has them."""
ABANDONED_AFTER = 24 * 3600
"""Seconds without a message. A run that is resumed later decodes the images again."""


def note_use(home: Path) -> None:
    """Note that a run is still under way."""
    if (home / IMAGES).is_dir():
        (home / IMAGES).touch()


def folder_of(received: Path, name: str) -> Path:
    """Return the folder of the bundle that was received under this name."""
    return received / name.encode().hex()


def keep_networks(home: Path) -> None:
    """Set aside the backbones that a run has sent, so that they need not travel again with its model."""
    names = (FEATURE_EXTRACTOR, MODEL + FROZEN_SUFFIX)
    if not (files := [path for name in names for path in folder_of(home / RECEIVED, name).glob("[!.]*")]):
        return
    networks = home.parent / NETWORKS
    shutil.rmtree(networks, ignore_errors=True)
    networks.mkdir()
    for path in files:
        path.replace(networks / path.name)


def clear(home: Path) -> None:
    """Delete all that a run has made of the images, but for the ledger."""
    process_cache.clear()
    for name in (IMAGES, RECEIVED):
        shutil.rmtree(home / name, ignore_errors=True)


def clear_abandoned(state: Path) -> None:
    """Do so for the runs that have long sent nothing."""
    for folder in state.glob(f"*/{IMAGES}"):
        with suppress(FileNotFoundError):
            if time.time() - folder.stat().st_mtime > ABANDONED_AFTER:
                clear(folder.parent)
                say(f"Deleted the decoded images of the run {folder.parent.name}, which has sent nothing for a day.")
