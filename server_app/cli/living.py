"""The commands that change a federation over the years. Each imports what it needs, so that ``--help`` is quick."""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from can_flower.errors import InputError
from server_app.cli.commands import AsJson, Directory, full_path

if TYPE_CHECKING:
    from client_app.site.instructing import Records

KitOrRun = Annotated[str, Argument(metavar="KIT_OR_DIR")]
State = Annotated[str | None, Option(metavar="FOLDER", help="By default the state folder of the kit's last `join`.")]

app = Typer()


@app.command()
def history(directory: Directory, as_json: AsJson = False) -> None:
    """List a run's changes, oldest first."""
    from server_app.reports.history import entries_of, text_lines
    from server_app.runs.directory import RunDirectory

    entries = entries_of(RunDirectory.open(full_path(directory)))
    print(json.dumps(entries, indent=1) if as_json else "\n".join(text_lines(entries)))


@app.command()
def erase(
    place: KitOrRun,
    files: Annotated[list[str] | None, Argument(metavar="[FILE]...")] = None,
    group: Annotated[str | None, Option(metavar="ID", help="All pictures of this group, such as a patient.")] = None,
    state: State = None,
) -> None:
    """Have the next extend take pictures out of the model. This cannot be undone.

    Give a site's kit, or a simulated run's directory. The files must still exist, and may be deleted afterwards.
    """
    from client_app.site import instructing

    if bool(files) == (group is not None):
        raise InputError("Name either the pictures to erase, or their --group.")
    instructing.erase(_records(place, state), list(map(full_path, files or [])), group)


@app.command()
def leave(kit: str, state: State = None) -> None:
    """At a site, have the next extend take all its pictures out of the model."""
    from can_flower.hosting.kit import Kit
    from client_app.site import instructing

    site = Kit.open(full_path(kit), server=False)
    instructing.leave(instructing.Records.of_kit(site, full_path(state) if state else None))


@app.command()
def rebuild(
    place: KitOrRun, learnt: Annotated[list[str], Argument(metavar="FILE_OR_FOLDER...")], state: State = None
) -> None:
    """Declare which pictures a run has learnt, so that the next extend rebuilds a lost ledger.

    Give a site's kit, or a simulated run's directory. The pictures must have the labels that they were learnt under,
    and any other picture counts as new. This also gives a ledger to a run of an earlier release.
    """
    from client_app.site import instructing

    instructing.rebuild(_records(place, state), list(map(full_path, learnt)))


def _records(place: str, state: str | None) -> "Records":
    """Open what the site with this kit keeps, or what the sites of this simulated run do."""
    from can_flower.hosting.kit import SETTINGS, Kit
    from client_app.site.instructing import Records
    from server_app.runs.directory import RunDirectory

    path = full_path(place)
    if (path / SETTINGS).exists():
        return Records.of_kit(Kit.open(path, server=False), full_path(state) if state else None)
    run = RunDirectory.open(path)
    if state:
        raise InputError("--state goes with a site's kit, and not with a run.")
    if run.is_deployed:
        raise InputError(
            f"The sites of {path} are deployed, and keep their own records. Run this there, with the site's kit."
        )
    return Records.of_run(path, run.manifest.run)
