"""Kits, and what the commands of a deployment refuse before they start anything."""

import socket
import stat

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from flwr.app import Error, Message, RecordDict

from can_flower.errors import InputError
from can_flower.hosting import keys
from can_flower.hosting.flower import Patch
from can_flower.hosting.kit import Address, Kit
from can_flower.messages import BAD_INPUT, Payload, encode
from client_app.guard.policy import Policy, read_policy
from client_app.hosting import joining
from client_app.hosting.checks import ClockError, UnreachableError, check_images
from client_app.hosting.joining import JoinedSite
from server_app.cli.main import execute
from server_app.hosting import certificates, kits, named_grid
from server_app.runtimes import deployed
from tests import support


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs in a folder with the kits of north and south, and returns what was said."""

    def run(line, code=0):
        capsys.readouterr()
        assert execute(line.split()) == code
        return " ".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    run("federation init kits --server 127.0.0.1:8000 --sites north, south")
    return run


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_kit_has_only_its_own_secrets(command, tmp_path):
    files = contents(tmp_path / "kits")
    secret = {name for name, data in files.items() if b"PRIVATE KEY" in data}

    assert secret == {"peers.key", "server/ca.key", "server/server.key", "north/site.key", "south/site.key"}
    assert {stat.S_IMODE((tmp_path / "kits" / name).stat().st_mode) for name in secret} == {0o600}
    assert files["north/ca.crt"] == files["server/ca.crt"] and files["north/site.key"] != files["south/site.key"]
    assert read_policy(tmp_path / "kits/north/policy.yaml") == Policy()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("federation init kits --server a:1 --sites east", "kits/server exists, and is never overwritten"),
        ("federation init new --server a --sites east", "must be HOST:PORT"),
        ("federation init new --server https://a:1 --sites east", "must be HOST:PORT"),
        ("federation init new --server a:65536 --sites east", "must be HOST:PORT"),
        ("federation init new --server 10.0.0.256:1 --sites east", "must be HOST:PORT"),
        ("federation init new --server 0.0.0.0:1 --sites east", "at which sites reach the server"),
        ("federation init new --server a:1 --sites east,east", "names 'east' twice"),
        ("federation init new --server a:1 --sites east,../west", "cannot be a site's name"),
        ("federation init new --server a:1 --sites ,", "names no site"),
        ("federation add kits --sites east,Server", "cannot be a site's name"),
        ("federation add kits --sites peers.key", "cannot be a site's name"),
        ("federation add kits --sites east,North", "a site named 'North' already"),
        ("federation add kits --sites east=kits/server/sites/north.pub", "the key of the site north"),
        ("federation add kits --sites east=kits/north/site.key", "is a private key"),
        ("federation add kits --sites east=kits/north/ca.crt", "not a public ECDSA key"),
        ("federation add kits --sites east=nothing.pub", "Cannot read"),
        ("federation remove kits --sites south,nort", "The nearest is 'north'"),
        ("federation key kits/north/site.key", "never overwritten"),
        ("serve kits/north", "the kit of the site north, and this needs the server's"),
        ("status nowhere", "is not a kit"),
        ("run --federation kits/south", "this needs the server's"),
        ("join kits/server --data .", "this needs a site's"),
        ("join kits --data .", "It holds these"),
        ("join kits/north --data nowhere", "nowhere is not a folder"),
        ("join kits/north --data . --device gpu", "--device"),
        ("join kits/north --data . --key kits/north/ca.crt", "not a private ECDSA key"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(command, tmp_path, line, cause):
    before = contents(tmp_path)

    assert cause in command(line, code=2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("text", ["Fl.Example.org:443", "fl.example.org.:443"])
def test_an_address_has_one_spelling(text):
    assert Address.parse(text, "") == Address("fl.example.org", 443)
    assert str(Address.parse("[::1]:80", "")) == "[::1]:80"


@pytest.mark.parametrize(
    "form", [(Encoding.OpenSSH, PublicFormat.OpenSSH), (Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)]
)
def test_a_site_may_bring_its_key_as_windows_saves_it(command, tmp_path, form):
    key = ec.generate_private_key(ec.SECP384R1()).public_key()
    (tmp_path / "own.pub").write_bytes(b"\xef\xbb\xbf" + key.public_bytes(*form).replace(b"\n", b"\r\n") + b"\r\n")

    command("federation add kits --sites no=own.pub")

    assert kits.server_kit(tmp_path / "kits").sites()["no"] == key
    assert Kit.open(tmp_path / "kits/no", server=False).name == "no"
    assert "has no key" in command("join kits/no --data .", code=2)


def test_a_key_of_another_kind_is_refused(command, tmp_path):
    (tmp_path / "own.pub").write_bytes(keys.public_text(ed25519.Ed25519PrivateKey.generate().public_key()))

    assert "not a public ECDSA key" in command("federation add kits --sites east=own.pub", code=2)


def test_a_server_that_moves_needs_a_renewed_certificate_and_a_free_port(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (tmp_path / "kits/server/kit.yaml").write_text(f"server: localhost:{taken.getsockname()[1]}")
        assert "is not for localhost" in command("serve kits/server", code=2)
        command("federation renew kits")
        assert "Address already in use" in command("serve kits/server", code=2)
    assert certificates.is_for(
        certificates.read_certificate(tmp_path / "kits/server/server.crt"), Address("localhost", 1)
    )


def test_with_no_server_status_lists_the_sites_and_a_run_leaves_nothing(command, tmp_path, monkeypatch):
    monkeypatch.setattr(deployed, "SECONDS_FOR_SERVE", 0)

    assert "north  offline" in command("status kits/server", code=1)
    assert "can-flower serve" in command("run folders --federation kits/server --out run", code=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "overrides", "sites"),
    [("base: folders", [], 2), ("base: demo\nfederation: {sites: 7}", [], 7), ("seed: 1", ["federation.sites=1"], 1)],
)
def test_a_run_waits_for_the_kits_sites_unless_the_user_says_otherwise(command, tmp_path, text, overrides, sites):
    (tmp_path / "own.yaml").write_text(text)

    settings = deployed.settings_for(kits.server_kit(tmp_path / "kits"), "own.yaml", overrides, tmp_path)

    assert (settings.federation.sites, settings.data.source) == (sites, "folders")


def test_a_site_cannot_describe_itself_by_another_name():
    def heard(content):
        return named_grid.require_name("north", Message(content, reply_to=Message(RecordDict(), 2, "query.describe")))

    def description(name):
        return encode(Payload({"name": name}), {"site": name})

    assert heard(description("north")).has_content()
    for content in (description("south"), description(None), RecordDict()):
        assert heard(content).error.code == BAD_INPUT and "north's key" in heard(content).error.reason
    assert heard(Error(101, "south: full disk")).error.reason == "north: south: full disk"


def test_join_needs_one_readable_training_image_in_any_layout(tmp_path):
    (tmp_path / "broken/train/red").mkdir(parents=True)
    (tmp_path / "broken/train/red/1.png").write_text("not a picture")
    (tmp_path / "empty").mkdir()
    support.write_class(tmp_path / "tests/test/red", support.pictures("red", 1))
    support.write_class(tmp_path / "domains/photo/train/red", support.pictures("red", 1))

    check_images(tmp_path / "domains")
    check_images(tmp_path / "domains/photo")
    for folder in ("broken", "empty", "tests"):
        with pytest.raises(InputError, match=f"{folder} has no"):
            check_images(tmp_path / folder)


@pytest.mark.parametrize(("policy", "device", "cause"), [("methods: [nope]", "cpu", "nope"), ("{}", "cuda:99", "GPUs")])
def test_join_checks_the_policy_and_the_device_before_it_connects(command, tmp_path, policy, device, cause):
    kit, data = Kit.open(tmp_path / "kits/north", server=False), support.write_folders(tmp_path / "data", ["red"], 1, 0)
    (kit.path / "policy.yaml").write_text(policy)
    config = {"policy": str(kit.path / "policy.yaml"), "data": str(data), "device": device}

    with pytest.raises(InputError, match=cause):
        JoinedSite(kit, keys.new_key(), config).run(0)


def test_a_site_that_waits_for_its_server_warns_once_of_each_kind_of_fault(command, tmp_path, monkeypatch, capsys):
    faults = [UnreachableError("Refused."), UnreachableError("Timed out."), ClockError("7 s."), ClockError("8 s.")]

    def check_server(*_):
        if faults:
            raise faults.pop(0)

    monkeypatch.setattr(joining, "check_server", check_server)
    monkeypatch.setattr(joining, "SECONDS_BETWEEN_TRIES", 0)
    site = JoinedSite(Kit.open(tmp_path / "kits/north", server=False), keys.new_key(), {"state": str(tmp_path)})
    capsys.readouterr()

    site._reach_server(patient=True)

    assert capsys.readouterr().err == "Warning: Refused. Trying again.\nWarning: 7 s. Trying again.\n"


def test_a_patch_of_something_that_flower_has_renamed_fails_as_it_is_declared():
    with pytest.raises(ImportError, match="has no reply_later"):
        Patch(Message, "reply_later")
