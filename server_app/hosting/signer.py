"""The federation's signer: the key that admits peers, and its list. Both lie beside the kits, and in none of them.

The server must never hold this key, since with it the server could invent peers.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from can_flower.errors import InputError
from can_flower.hosting import keys
from can_flower.hosting import kit as files
from can_flower.hosting.peers import PeerList
from can_flower.storage.files import write_atomically


class Signer:
    """``peers`` has the sites that it has admitted. ``folder`` is the one that holds the kits."""

    def __init__(self, folder: Path, key: keys.PrivateKey) -> None:
        self.folder, self.key = folder, key
        self.peers = PeerList.signed(key, {})

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Return the signer whose key is in this folder, with its stored list."""
        key_file, list_file = folder / files.SIGNER_KEY, folder / files.PEERS
        if not key_file.exists():
            return None
        signer = cls(folder, keys.read_private(key_file))
        if list_file.exists():
            stored = PeerList.read(list_file)
            if stored.signer != signer.peers.signer:
                raise InputError(f"{key_file} is not the key that signed {list_file}.")
            signer.peers = stored
        return signer

    def admit(self, sites: Mapping[str, keys.PublicKey]) -> None:
        self.peers.sites |= PeerList.signed(self.key, sites).sites

    def strike(self, names: Iterable[str]) -> None:
        """Leave these sites out of the lists that are written from now on."""
        for name in list(names):
            self.peers.sites.pop(name, None)

    def save(self) -> None:
        if not (self.folder / files.SIGNER_KEY).exists():
            keys.write_private(self.folder / files.SIGNER_KEY, self.key)
        self.hand_to(self.folder)

    def hand_to(self, kit: Path) -> None:
        write_atomically(kit / files.PEERS, self.peers.as_bytes())
