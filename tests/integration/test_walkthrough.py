"""The commands of docs/guide/quickstart.md, as they are printed."""

import json
import re
import shlex

import onnxruntime

from server_app.cli.main import execute
from tests import support
from tests.support import stand_ins

COLOUR = {"robin": "red", "robbin": "red", "wren": "green", "owl": "blue", "blurry": "grey"}
FOLDERS = {
    "sites/north/train": ["robin", "wren"],
    "sites/north/test": ["robin", "wren", "owl"],
    "sites/south/train": ["robbin", "owl"],
    "sites/south/test": ["robbin", "owl"],
    "sites/west/train": ["wren", "owl", "blurry"],
    "photos": ["robin", "wren", "owl"],
}


def test_the_page_leads_to_a_judged_mended_and_exported_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    stand_ins.image_model(tmp_path / "cache", "dinov2", depth=3, name="facebook/dinov2-small", patch_size=42)
    for seed, (folder, names) in enumerate(FOLDERS.items()):
        for name in names:
            count = 30 if folder.endswith("train") else 10
            support.write_class(tmp_path / folder / name, support.pictures(COLOUR[name], count, seed))
    blocks = re.findall(r"```sh\n(.*?)```", (support.ROOT / "docs/guide/quickstart.md").read_text(), re.DOTALL)
    printed = {}

    for program, *arguments in map(shlex.split, "".join(blocks).replace("\\\n", "").splitlines()):
        assert program == "can-flower" and execute(arguments) == 0, capsys.readouterr().err
        printed[arguments[0]] = capsys.readouterr().out
        if arguments[0] == "run":
            trained = support.results(tmp_path / "runs/birds")

    confused = {
        (true, said) for true, row in trained["evaluation"]["confusion"].items() for said in row if said != true
    }
    assert confused and confused <= {("robin", "robbin"), ("robbin", "robin")}
    assert round(trained["sites"]["north"]["alone"], 1) == 66.7
    header, *rows = printed["predict"].splitlines()
    assert header == "path,class,probability,novelty,unknown" and len(rows) == 2 * 30
    assert printed["evaluate"].startswith("Accuracy 100.0% on 30 images")
    session = onnxruntime.InferenceSession(tmp_path / "birds.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    probabilities, _, _ = session.run(None, {"images": support.pictures("blue", 1, seed=99, size=20)})
    assert sorted(classes) == ["owl", "robin", "wren"] and classes[probabilities.argmax()] == "owl"
