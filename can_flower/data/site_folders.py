"""``data.site_folders``: each folder under ``data.path`` is a simulated site's own."""

from can_flower.config import DataSettings, normal_name
from can_flower.data.pictures import is_clutter
from can_flower.errors import InputError

LONGEST_NAME = 100


def site_folders(data: DataSettings) -> dict[str, DataSettings]:
    """How each site reads its folder, in order of name."""
    if not (data.path and data.path.is_dir()):
        raise InputError(f"data.site_folders needs data.path to be a folder of sites, and {data.path} is not one.")
    sites = {}
    for path in (each for each in data.path.iterdir() if each.is_dir() and not is_clutter(each.name)):
        name = normal_name(path.name)
        if name.lower() in ("train", "test"):
            raise InputError(f"{data.path} has {name}/ at its top, but data.site_folders wants <site>/train/<class>/.")
        if name in sites or len(name) > LONGEST_NAME or not name.isprintable():
            raise InputError(f"A site needs a name of its own, of up to {LONGEST_NAME} characters. Rename {path}.")
        sites[name] = data.model_copy(update={"path": path, "site_folders": False})
    if not sites:
        raise InputError(f"{data.path} has no folders. data.site_folders wants <site>/train/<class>/.")
    return dict(sorted(sites.items()))
