"""A server that makes up masking keys, and sites that are added or lose their state."""

import math
import os
import shutil
import uuid

import pytest

from can_flower.errors import FederationError
from can_flower.hosting import keys
from can_flower.hosting.peers import PeerList, prove
from can_flower.messages import Payload, decode
from client_app.guard import masks
from client_app.guard.peers import own_fingerprint
from server_app.cli.main import execute
from server_app.runs.directory import RunDirectory
from strategies.heads.state import GaussianState
from tests import support
from tests.support import grids
from tests.support.trust import CLOSED_FORM, DEPLOYED, FOUR, Sites

SECURE = "federation.secure_sums=true"
NARROW = ("method.name=closed-form", "method.descriptor=features", "method.random_features=24")
PRIVATE = (*DEPLOYED[:2], *NARROW, "privacy.epsilon=1", "tasks.classes=[[red,green]]", SECURE)


def with_kits(root, names=grids.SITES):
    """Sites that have what `join` would find in the kits under root/kits."""
    sites = Sites(root, names)
    for config in sites.nodes.values():
        kit = root / "kits" / config["name"]
        config.update(key=str(kit / "site.key"), peers=str(kit / "peers.json"))
        if not (kit / "peers.json").exists():
            del config["peers"]
    return sites


def federation(root, action, *words):
    assert execute(["federation", action, str(root / "kits"), *words]) == 0


@pytest.fixture
def root(tmp_path):
    federation(tmp_path, "init", "--server", "127.0.0.1:8000", "--sites", ",".join(grids.SITES))
    return tmp_path


def masked_request(sites, site):
    """The site's last request for its sums."""
    requests = [request for request, _ in sites.sent(site, "query.exchange")]
    return [request for request in requests if decode(request.content)[1]["exchange"] == "moments"][-1]


def in_a_new_run(new_keys, proofs=()):
    def change(payload, envelope):
        terms, envelope["run"] = envelope["masks"], uuid.uuid4().hex
        terms["keys"] |= new_keys
        terms["proofs"] = terms.get("proofs", {}) | {name: proof.model_dump() for name, proof in dict(proofs).items()}
        envelope["digests"] = {name: each for name, each in envelope["digests"].items() if name in payload.bundles}

    return change


def made_up(count):
    return {f"ghost-{number}": os.urandom(32).hex() for number in range(count)}


def noise_of(sites, site):
    """The deviation that the site's audit log last states."""
    return [line["noise"] for line in sites.audit(site) if "noise" in line][-1]


def test_a_site_masks_only_with_keys_that_its_peers_have_signed(config, root):
    sites = with_kits(root)
    support.train(config, root / "run", *PRIVATE, grid=sites)
    request, key = masked_request(sites, "north"), masks.public_key(root / "stranger")
    own, servers = keys.new_key(), keys.read_private(root / "kits/server/ca.key")
    south, listed = keys.read_private(root / "kits/south/site.key"), PeerList.read(root / "kits/peers.json")

    def admitted(name, signer):
        return prove(name, key, own, PeerList.signed(signer, {name: own.public_key()}))

    borrowed = admitted("ghost", own).model_copy(update={"admission": listed.sites["south"].admission})
    forgeries = {
        "unsigned": in_a_new_run(made_up(999)),
        "admitted by itself": in_a_new_run({"ghost": key}, {"ghost": admitted("ghost", own)}),
        "admitted by the server's kit": in_a_new_run({"ghost": key}, {"ghost": admitted("ghost", servers)}),
        "with another's admission": in_a_new_run({"ghost": key}, {"ghost": borrowed}),
        "a peer under a second name": in_a_new_run({"ghost": key}, {"ghost": prove("south", key, south, listed)}),
        "under a peer's old signature": in_a_new_run({"south": key}),
        "under a peer's name": in_a_new_run({"south": key}, {"south": admitted("south", own)}),
        "with no key at all": in_a_new_run({"ghost": key}, {"ghost": borrowed.model_copy(update={"site_key": "?"})}),
    }
    for forgery, change in forgeries.items():
        assert "not signed by one of its kit's peers" in sites.again(request, change).error.reason, forgery
    assert sites.again(request, in_a_new_run({})).has_content()


def test_keys_that_are_only_pinned_take_no_share_of_the_noise(config, root):
    """North has no list, and west only its policy's. So the sum has 1 + 1/3 + 1/3 of the variance that ε needs."""
    for site in ("north", "west"):
        (root / "kits" / site / "peers.json").unlink()
    sites = with_kits(root)
    sites.set_policy("west", f"peers: { {site: own_fingerprint(root / site / 'state') for site in grids.SITES} }")
    support.train(config, root / "alone", *PRIVATE[:-1], "federation.secure_sums=false", grid=sites)
    whole = noise_of(sites, "north")

    support.train(config, root / "run", *PRIVATE, grid=sites)

    assert [noise_of(sites, site) / whole for site in grids.SITES] == pytest.approx([1, *[1 / math.sqrt(3)] * 2], 0.01)
    state = GaussianState(Payload(RunDirectory.open(root / "run").checkpoint.values))
    assert state.noise_variance == pytest.approx(5 / 3 * (2 * whole) ** 2, rel=0.01)  # That of the scatter.
    assert sites.again(masked_request(sites, "north"), in_a_new_run(made_up(999))).has_content()
    assert noise_of(sites, "north") == pytest.approx(whole, rel=0.01)


def test_old_sites_accept_an_added_site_and_one_that_lost_its_state_with_no_change_of_their_own(config, root):
    support.train(config, root / "first", *CLOSED_FORM, SECURE, grid=with_kits(root))
    before, lost = (root / "kits/north/peers.json").read_bytes(), masks.public_key(root / "south/state")
    federation(root, "add", "--sites", "east")
    shutil.rmtree(root / "south/state")

    support.train(config, root / "second", *CLOSED_FORM, SECURE, grid=(sites := with_kits(root, FOUR)))

    used = sites.masks_of(masked_request(sites, "north"))["keys"]
    assert list(used) == FOUR and used["south"] != lost
    assert (root / "kits/north/peers.json").read_bytes() == before


def test_a_site_that_was_added_without_the_signers_key_is_refused_until_it_is_listed(config, root, capsys):
    (root / "kits/peers.key").rename(root / "elsewhere.key")
    federation(root, "add", "--sites", "east")
    assert "federation peers" in capsys.readouterr().err
    with pytest.raises(FederationError, match="masking key of east is not signed"):
        support.train(config, root / "refused", *CLOSED_FORM, SECURE, grid=with_kits(root, FOUR))

    (root / "elsewhere.key").rename(root / "kits/peers.key")
    old = {site: (root / "kits" / site / "peers.json").read_bytes() for site in grids.SITES}
    federation(root, "peers")
    for site, contents in old.items():
        (root / "kits" / site / "peers.json").write_bytes(contents)

    support.train(config, root / "run", *CLOSED_FORM, SECURE, grid=(sites := with_kits(root, FOUR)))
    assert list(sites.masks_of(masked_request(sites, "north"))["keys"]) == FOUR


def test_an_addition_admits_no_key_that_was_only_put_into_the_servers_kit(root):
    (root / "kits/server/sites/ghost.pub").write_bytes(keys.public_text(keys.new_key().public_key()))
    federation(root, "remove", "--sites", "west")
    federation(root, "add", "--sites", "east")

    assert sorted(PeerList.read(root / "kits/east/peers.json").sites) == ["east", "north", "south"]


def test_one_command_gives_stored_kits_their_peers(config, tmp_path):
    shutil.copytree(support.ROOT / "tests/stored/release-c547eac/kits", tmp_path / "kits")
    federation(tmp_path, "add", "--sites", "west")
    support.train(config, tmp_path / "pinned", *PRIVATE, grid=(sites := with_kits(tmp_path)))
    whole = noise_of(sites, "north")

    federation(tmp_path, "peers")
    support.train(config, tmp_path / "listed", *PRIVATE, grid=(sites := with_kits(tmp_path)))

    assert noise_of(sites, "north") == pytest.approx(whole / math.sqrt(3), rel=0.01)
