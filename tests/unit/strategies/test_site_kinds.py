"""What the server makes of the descriptions of each kind of site."""

from can_flower.messages.envelope import SiteInfo
from strategies.federation.site_kinds import Folders, Partitions

CAT = ("", "cat")


def holding(counts, fingerprints):
    return SiteInfo(name=None, device="cpu", gpu=False, counts=counts, notes=[], fingerprints=fingerprints)


def test_partitions_count_their_one_source_once():
    kind = Partitions(3)
    sites = dict.fromkeys(kind.names, holding({"cat": 4, "dog": 5}, {"cat": 1, "dog": 2}))

    assert kind.partitions == {"site-1": 0, "site-2": 1, "site-3": 2}
    assert kind.count_images(sites, ["cat"]) == 4
    assert kind.within(kind.fingerprints(sites), [CAT]) == {"cat": 1}


def test_folders_count_and_fingerprint_each_site():
    kind = Folders(["cat", "north"])  # A site may have the name of a class.
    sites = {"cat": holding({"cat": 4, "dog": 5}, {"cat": 1, "dog": 2}), "north": holding({"cat": 6}, {"cat": 3})}

    assert kind.count_images(sites, ["cat"]) == 4 + 6
    assert kind.within(kind.fingerprints(sites), [CAT]) == {"cat/cat": 1, "north/cat": 3}
