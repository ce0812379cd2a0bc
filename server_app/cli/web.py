"""The command that serves a model. It imports what it needs, so that ``--help`` is quick."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from can_flower import load_model
from can_flower.console import as_log, say
from can_flower.errors import InputError
from server_app.cli.commands import Backbone, Device, full_path

if TYPE_CHECKING:
    from can_flower.hosting.kit import Kit
    from client_app.site.instructing import Records
    from client_app.web.desk import Desk

app = Typer()


@app.command("app")
def serve_app(
    place: Annotated[str, Argument(metavar="DIR_OR_KIT")],
    data: Annotated[
        str | None, Option(metavar="FOLDER", help="The labelled pictures; by default those of `join`, or of the run.")
    ] = None,
    inbox: Annotated[str | None, Option(metavar="FOLDER", help="Pictures to label.")] = None,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="With 0, any that is free.")] = 8700,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    name: Annotated[list[str] | None, Option(metavar="HOST", help="A further name by which it is reached.")] = None,
    device: Device = "cpu",
    backbone: Backbone = None,
) -> None:
    """Serve a model's HTTP API, and a page to try it, label pictures and review labels, until Ctrl-C."""
    from can_flower.hosting.kit import Address
    from client_app.web.serving import serve

    data_folder, inbox_folder = (None if each is None else full_path(each) for each in (data, inbox))
    with as_log(), suppress(KeyboardInterrupt):
        desk, kit = open_desk(full_path(place), data_folder, inbox_folder, device, backbone)
        serve(desk, kit, Address(host.strip("[]"), port), name or [])


def open_desk(
    path: Path, data: Path | None = None, inbox: Path | None = None, device: str = "cpu", backbone: str | None = None
) -> tuple["Desk", "Kit | None"]:
    """Open a run's or a kit's model and the site's folders, and take back any decision that was cut short."""
    from can_flower.data.files import lies_within
    from can_flower.hosting.kit import SETTINGS, Kit
    from can_flower.storage.edition import MODEL_FILE
    from client_app.web.desk import Desk
    from client_app.web.inference import Batcher, ModelFolder
    from server_app.runs.editions import edition_in

    kit = Kit.open(path, server=False) if (path / SETTINGS).exists() else None
    models = ModelFolder(path, partial(load_model, path, device, backbone), partial(edition_in, path))
    if not (kit or (path / MODEL_FILE).exists()):
        raise InputError(f"{path} is neither a site's kit nor a run with a {MODEL_FILE}.")
    models.follow()
    if kit:
        data = data or kit.data_folder()
        if not models.served:
            say(f"{path} has no model yet. It is served as soon as `join` has received one.")
    else:
        reading = models.current().edition.data
        is_one_folder = reading.source == "folders" and reading.path and reading.path.is_dir()
        data = data or (reading.path if is_one_folder and not reading.site_folders else None)
    for option, folder in {"--data": data, "--inbox": inbox}.items():
        if folder and not folder.is_dir():
            raise InputError(f"{option}: {folder} is not a folder.")
    if data and inbox and (lies_within(inbox, data) or lies_within(data, inbox)):
        raise InputError(f"--inbox must lie apart from {data}, or a run would take its pictures for labelled ones.")
    desk = Desk(models, Batcher(), data, inbox, partial(_records, path, kit), deployed=bool(kit))
    desk.recover()
    return desk, kit


def _records(path: Path, kit: "Kit | None") -> "Records | None":
    """Open what a kit's site or a simulated run's sites keep. Any other model has no such records here."""
    from client_app.site.instructing import Records
    from server_app.runs.directory import RunDirectory
    from server_app.runs.state import MANIFEST

    if kit:
        return Records.of_kit(kit) if kit.state_folder().is_dir() else None
    run = RunDirectory.open(path) if (path / MANIFEST).exists() else None
    return Records.of_run(path, run.manifest.run) if run and not run.is_deployed else None
