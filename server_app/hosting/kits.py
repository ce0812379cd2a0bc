"""Writing kits, and changing who belongs to a federation. A running `serve` follows each change."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml
from cryptography.hazmat.primitives.serialization import PrivateFormat

from can_flower.config import normal_name
from can_flower.console import say, warn
from can_flower.errors import InputError, suggestion
from can_flower.hosting import keys
from can_flower.hosting import kit as files
from can_flower.hosting.kit import SERVER, Address, Kit
from can_flower.storage.files import write_atomically
from server_app.hosting import certificates, renewal
from server_app.hosting.signer import Signer

NewSites = Mapping[str, Path | None]
"""Each site's name, and the file of its public key if it brings one."""

MAX_SITES = 10_000
RESERVED = (SERVER, files.PEERS, files.SIGNER_KEY)


def server_kit(path: Path) -> Kit:
    """Open the server's kit, from its own path or from the folder that holds it."""
    return Kit.open(path / SERVER if (path / SERVER / files.SETTINGS).exists() else path, server=True)


def create_federation(folder: Path, address: Address, sites: NewSites, policy: str) -> None:
    """Write the server's kit, with a new authority, and a kit for each site. ``policy`` is their policy.yaml."""
    if address.ip and address.ip.is_unspecified:
        raise InputError(f"--server is the address at which sites reach the server, and {address.host} is none.")
    kit = Kit(folder / SERVER, address, SERVER)
    own_keys = _check_new_sites(kit, {}, sites)
    for path in (kit.path, folder / files.SIGNER_KEY, folder / files.PEERS):
        _require_new(path)
    with _new_kit(kit.path, server=str(address)):
        authority_key = keys.new_key()
        keys.write_private(kit.path / files.AUTHORITY_KEY, authority_key, PrivateFormat.PKCS8)
        keys.write_new(kit.path / files.AUTHORITY, certificates.new_authority(authority_key))
        keys.write_private(kit.path / files.SERVER_KEY, keys.new_key(), PrivateFormat.PKCS8)
        _write_certificate(kit)
        _write_sites(kit, own_keys, policy, Signer(folder, keys.new_key()))
    say(f"The server's kit is {kit.path}. Send each site its own kit, by a way that keeps it secret.")
    _advise_on_signer(folder)


def add_sites(kit: Kit, sites: NewSites, policy: str) -> None:
    """Write the new sites' kits, with an admission that the old sites accept as they are, if the signer is here."""
    signer = Signer.find(kit.path.parent)
    _write_sites(kit, _check_new_sites(kit, kit.sites(), sites), policy, signer)
    if not signer:
        warn(
            f"There is no {kit.path.parent / files.SIGNER_KEY}, so sites that have a list of peers will not mask with "
            f"{', '.join(sites)}. Run `can-flower federation peers` on a copy of the server's kit beside that key, "
            f"and put its {files.PEERS} into each new kit."
        )


def list_peers(kit: Kit) -> None:
    """Sign the list of the sites in the server's kit, and put it into each of their kits that is still beside that."""
    folder, sites = kit.path.parent, kit.sites()
    signer = Signer.find(folder) or Signer(folder, keys.new_key())
    signer.strike(signer.peers.sites)
    signer.admit(sites)
    signer.save()
    for name, key in sites.items():
        if (folder / name / files.SETTINGS).exists():
            signer.hand_to(folder / name)
        say(f"Admitted {name}, with the key {keys.fingerprint(key)}.")
    say(f"Check these with the sites. Each puts {folder / files.PEERS} into its kit, and starts `join` again.")
    _advise_on_signer(folder)


def remove_sites(kit: Kit, names: list[str]) -> None:
    registered = {normal_name(file.stem): file for file in (kit.path / files.SITES).glob("*.pub")}
    for name in set(names) - registered.keys():
        raise InputError(f"{kit.path} has no site {name!r}.{suggestion(name, registered)}")
    if signer := Signer.find(kit.path.parent):
        signer.strike(names)
        signer.save()
    for name in names:
        registered[name].unlink()
        say(f"The server no longer accepts {name}'s key.")


def renew_certificate(kit: Kit) -> None:
    _write_certificate(kit)
    say(f"The certificate is for {kit.address.host}, and lasts until {renewal.expiry(kit):%Y-%m-%d}.")


def make_key(path: Path) -> None:
    """Write a site's own private key, and its public key beside it."""
    public, key = path.with_name(f"{path.name}.pub"), keys.new_key()
    _require_new(path)
    _require_new(public)
    path.parent.mkdir(parents=True, exist_ok=True)
    keys.write_private(path, key)
    keys.write_new(public, keys.public_text(key.public_key()))
    say(f"Keep {path}, and send {public} to the server. Its fingerprint is {keys.fingerprint(key.public_key())}.")


def _advise_on_signer(folder: Path) -> None:
    say(f"Keep {folder / files.SIGNER_KEY} away from the server: whoever holds it can admit peers to masked sums.")


def _write_certificate(kit: Kit) -> None:
    authority = certificates.read_certificate(kit.path / files.AUTHORITY)
    signer, key = (keys.read_private(kit.path / name) for name in (files.AUTHORITY_KEY, files.SERVER_KEY))
    if signer.public_key() != authority.public_key():
        raise InputError(f"{kit.path / files.AUTHORITY_KEY} is not the key of {files.AUTHORITY}.")
    certificate = certificates.new_certificate(kit.address, key.public_key(), authority, signer)
    write_atomically(kit.path / files.CERTIFICATE, certificate)


def _check_new_sites(kit: Kit, present: dict[str, keys.PublicKey], sites: NewSites) -> dict[str, keys.PublicKey | None]:
    """Check the new sites' names and keys, and return the key that each brings, if any.

    Names must differ by more than case, since kits are copied to file systems that ignore it.
    """
    if len(present) + len(sites) > MAX_SITES:
        raise InputError(f"A federation has at most {MAX_SITES:,} sites.")
    taken = {name.casefold() for name in present}
    owners = {keys.public_text(key): name for name, key in present.items()}
    own_keys: dict[str, keys.PublicKey | None] = {}
    for name, file in sites.items():
        if not re.fullmatch(r"\w([\w .-]{0,58}\w)?", name) or name.casefold() in RESERVED:
            rule = "up to 60 letters and digits, with _ - . or spaces between them"
            raise InputError(f"{name!r} cannot be a site's name. It must be {rule}, and none of {', '.join(RESERVED)}.")
        if name.casefold() in taken:
            raise InputError(f"There is a site named {name!r} already.")
        taken.add(name.casefold())
        _require_new(kit.path.parent / name)
        own_keys[name] = key = keys.read_public(file) if file else None
        if key and (owner := owners.setdefault(keys.public_text(key), name)) != name:
            raise InputError(f"{file} is the key of the site {owner} already.")
    return own_keys


def _write_sites(kit: Kit, own_keys: Mapping[str, keys.PublicKey | None], policy: str, signer: Signer | None) -> None:
    """Write all of the sites' kits or none, and only then register their keys."""
    public: dict[str, keys.PublicKey] = {}
    with ExitStack() as written:
        for name, key in own_keys.items():
            path = written.enter_context(_new_kit(kit.path.parent / name, server=str(kit.address), site=name))
            keys.write_new(path / files.AUTHORITY, kit.authority())
            keys.write_new(path / files.POLICY, policy.encode())
            if key is None:
                keys.write_private(path / files.SITE_KEY, private := keys.new_key())
                key = private.public_key()
            public[name] = key
        if signer:
            signer.admit(public)
            for name in public:
                signer.hand_to(kit.path.parent / name)
            signer.save()
    for name, key in public.items():
        write_atomically(kit.path / files.SITES / f"{name}.pub", keys.public_text(key))
        own = f" It has no key: {name} puts its own there, as {files.SITE_KEY}." if own_keys[name] else ""
        say(f"Wrote {kit.path.parent / name}, for the key {keys.fingerprint(key)}.{own}")


def _require_new(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise InputError(f"{path} exists, and is never overwritten.")


@contextmanager
def _new_kit(path: Path, **contents: str) -> Iterator[Path]:
    """Make a kit's folder with its kit.yaml, and remove it again if the block fails."""
    _require_new(path)
    try:
        path.mkdir(mode=0o700, parents=True)
    except OSError as error:
        raise InputError(f"Cannot make {path}: {error.strerror}.") from None
    try:
        keys.write_new(path / files.SETTINGS, yaml.safe_dump(contents, allow_unicode=True).encode())
        yield path
    except BaseException:
        shutil.rmtree(path)
        raise
