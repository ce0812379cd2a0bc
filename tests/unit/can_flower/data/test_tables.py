"""Pictures that a table labels."""

import re

import pytest

from can_flower.config import DataSettings
from can_flower.data import sources
from can_flower.errors import InputError
from tests import support
from tests.support.trees import listed, listing, plant, told

PICTURES = "images/01.jpg images/02.jpg images/03.JPG"
LABELLED = "mésange:images/02.jpg robin:images/01.jpg robin:images/03.JPG"
PLAIN = "file,label\n01.jpg,robin\n02.jpg,mésange\n03.JPG,robin\n"


def write(root, pictures=PICTURES, **tables):
    """``labels_csv=...`` writes ``labels.csv``."""
    plant(root, pictures)
    for name, text in tables.items():
        path = root / ".".join(name.rsplit("_", 1))
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


SAVED = {
    "plain": PLAIN,
    "excel utf-8": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "excel unicode text": PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "excel for mac": PLAIN.replace("\n", "\r"),
    "semicolons": PLAIN.replace(",", ";"),
    "sep line": "sep=;\n" + PLAIN.replace(",", ";"),
    "numbers' title": "Table 1\n" + PLAIN,
    "padded title and empty rows": "Birds,,\nSaved,May,\n,,\n" + PLAIN.replace("\n", ",\n") + ",,\n\n",
    "typed": 'File Name, Class \n03.jpg, robin \n"02.jpg", "me\u0301sange"\n./01.jpg, robin',
    "no heading": PLAIN.partition("\n")[2],
    "other headings": PLAIN.replace("file,label", "Datei,Art"),
    "other order": "species,site,image\nrobin,x,01.jpg\nmésange,x,02.jpg\nrobin,y,03.JPG\n",
    "no suffix": "id,breed\n01,robin\n02,mésange\n03,robin\n",
    "zeros lost": ",id,label\n1,3,robin\n2,1,robin\n3,2,mésange\n",
    "backslashes": PLAIN.replace("\n0", "\nimages\\0"),
    "another machine": PLAIN.replace("\n0", "\nC:\\Users\\me\\photos\\0"),
    "number and name": "file,class_id,class_name\n01.jpg,0,robin\n02.jpg,1,mésange\n03.JPG,0,robin\n",
    "label and more": "file,category,label\n01.jpg,bird,robin\n02.jpg,bird,mésange\n03.JPG,bird,robin\n",
    "one-hot": "filename, robin, mésange, wren\n01.jpg, 1, 0, 0\n02.jpg, 0, 1, 0\n03.JPG, 1, 0, 0\n",
    "one-hot decimals": "image;robin;mésange\n01;1,0;0,0\n02;0,0;1,0\n03;1,0;0,0\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_means_the_same_however_it_is_saved(tmp_path, form):
    write(tmp_path, labels_csv=SAVED[form])

    assert (listed(tmp_path, "train"), told(tmp_path)) == (LABELLED, [])


@pytest.mark.parametrize(
    "table",
    [
        {"labels_txt": PLAIN.partition("\n")[2].replace(",", " ")},
        {"labels_txt": SAVED["excel unicode text"]},
        {"birds_tsv": PLAIN.replace(",", "\t")},
        {"images/metadata_csv": PLAIN},
        {"annotations/all_csv": PLAIN},
        {"labels_csv": PLAIN, "labels_xlsx": "PK"},
        {"images/metadata_jsonl": re.sub("(.+),(.+)", r'{"file_name": "\1", "label": "\2"}', PLAIN[11:])},
    ],
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_table_is_found_wherever_it_is_usually_kept(tmp_path, table, wrapped):
    write(tmp_path / ("birds" * wrapped), **table)

    assert (listed(tmp_path, "train").replace("birds/", ""), told(tmp_path)) == (LABELLED, [])


@pytest.mark.parametrize(
    ("pictures", "tables", "said"),
    [
        ("i/1.jpg i/2.jpg", {"all_csv": "file,label,split\n1.jpg,a,Training\n2.jpg,b,valid"}, []),
        ("i/1.jpg i/2.jpg", {"all_csv": "file,Teil,label\n1.jpg,train,a\n2.jpg,test,b"}, []),
        ("i/1.jpg i/2.jpg", {"all_csv": "name,label,is_valid\n1.jpg,a,False\n2.jpg,b,True"}, []),
        ("i/1.jpg i/2.jpg", {"trainLabels_csv": "id,label\n1,a", "val_csv": "id,label\n2,b"}, []),
        ("train/1.jpg test/1.jpg", {"train_csv": "id,label\n1,a", "test_csv": "id,label\n1,b"}, []),
        ("train/1.jpg test/1.jpg", {"metadata_csv": "file_name,label\ntrain/1.jpg,a\ntest/1.jpg,b"}, []),
        ("train/1.jpg test/1.jpg", {"train/m_csv": "file,label\n1.jpg,a", "test/m_csv": "file,label\n1.jpg,b"}, []),
        ("Train/a/1.png Test/1.png", {"Test_csv": "Width,ClassId,Path\n9,b,Test/1.png"}, []),
        (
            "train_images/1.jpg train_images/2.jpg test_images/1.jpg",
            {
                "train_csv": "id,label\n1,a",
                "val_csv": "path,label\ntrain_images/2.jpg,b",
                "sample_submission_csv": "1,a",
            },
            ["Not used: test_images, sample_submission.csv."],
        ),
    ],
)
def test_the_split_comes_from_a_column_a_tables_name_or_a_folder(tmp_path, pictures, tables, said):
    train, test, *_ = pictures.split()
    write(tmp_path, pictures, **tables)

    assert (listed(tmp_path, "train"), listed(tmp_path, "test"), told(tmp_path)) == (f"a:{train}", f"b:{test}", said)


def test_missing_files_and_unlisted_pictures_are_named(tmp_path):
    rows = "file,label,split\n00.jpg,a,train\n01.jpg,a,train\n01.jpg,a,train\n02.jpg,,train\n04.jpg,a,spare\n"
    write(tmp_path, f"{PICTURES} images/04.jpg", labels_csv=rows)

    assert listed(tmp_path, "train") == "a:images/01.jpg"
    assert told(tmp_path) == [
        "labels.csv, line 2: there is no 00.jpg",
        "labels.csv, line 5: 02.jpg has no label",
        "labels.csv, line 6: the split 'spare' is not train, val or test",
        "labels.csv: a second row for images/01.jpg",
        "images/03.JPG: not in labels.csv",
    ]


def test_a_missing_first_file_is_not_taken_for_a_heading_nor_for_its_namesake(tmp_path):
    write(tmp_path, "x/1.jpg x/2.jpg", labels_csv="y/1.jpg,b\nx/1.jpg,a\nx/2.jpg,a")

    assert listed(tmp_path, "train") == "a:x/1.jpg a:x/2.jpg"
    assert told(tmp_path) == ["labels.csv, line 1: there is no y/1.jpg"]


@pytest.mark.parametrize(
    ("table", "train", "said"),
    [
        ("id,dx\n1,x\n2,x", "x:a/1.jpg x:b/2.jpg", "The classes come from t.csv"),
        ("file,author\n1.jpg,x\n2.jpg,x", "a:a/1.jpg b:b/2.jpg", "A table is not used: t.csv has no column"),
        (
            "path,class,probability\n1.jpg,x,1\n2.jpg,x,1",
            "a:a/1.jpg b:b/2.jpg",
            "A table is not used: t.csv holds pred",
        ),
    ],
)
def test_beside_folders_only_a_table_of_labels_decides(tmp_path, table, train, said):
    write(tmp_path, "images/a/1.jpg images/b/2.jpg", t_csv=table)

    assert listed(tmp_path, "train").replace("images/", "") == train
    assert [line[: len(said)] for line in told(tmp_path)] == [said]


def test_no_table_changes_a_split_that_is_sorted_into_classes(tmp_path):
    write(tmp_path, "train/a/1.jpg train/a/2.jpg test/1.jpg", train_csv="id,label\n1,x", val_csv="id,label\n2,x")

    assert (listed(tmp_path, "train"), listed(tmp_path, "test")) == ("a:train/a/1.jpg a:train/a/2.jpg", "")


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"labels_xlsx": "PK"}, "labels.xlsx is a workbook. Save its sheet of labels beside it as CSV UTF-8"),
        ({"labels_csv": PLAIN.encode("cp1252")}, "labels.csv, line 3 is not UTF-8. Save"),
        ({"labels_csv": "\n"}, "labels.csv is empty"),
        ({"labels_csv": "file,label\nx.jpg,a"}, "labels.csv names none of the pictures"),
        ({"labels_csv": "file\n01.jpg"}, "heading 'label'. It has 'file'."),
        ({"labels_csv": "file,a,b\n01.jpg,x,y\n02.jpg,x,y"}, "heading 'label'. It has 'file', 'a', 'b'."),
        ({"labels_csv": "file,class,species\n01.jpg,x,y\n02.jpg,x,z"}, "heading 'label'"),
        ({"labels_csv": "file,a,b\n01.jpg,1,0\n02.jpg,1,1"}, "line 3 marks 'a' and 'b'"),
        ({"labels_csv": "file,label\n01.jpg,robin, European"}, "line 2 has more cells than the heading"),
        ({"labels_csv": 'file,label\n01.jpg,"robin\n02.jpg,wren'}, "line 2: unexpected end of data"),
        ({"labels_csv": "file,label,split\n01.jpg,a,0"}, "'split' must say train, val or test, not '0'"),
        ({"labels_csv": "file,label\n04,a"}, "line 2: '04' may be"),
        ({"labels_jsonl": '{"file": "01.jpg"}\n[1]'}, "line 2 is not a JSON object"),
        ({"labels_csv": PLAIN, "labels (1)_csv": PLAIN}, "label the pictures. Move one away"),
    ],
)
def test_a_table_that_is_faulty_or_ambiguous_is_named_with_the_cause(tmp_path, tables, message):
    write(tmp_path, f"{PICTURES} images/04.jpg images/04.png".replace("images", "birds"), **tables)

    with pytest.raises(InputError, match=re.escape(message)):
        listing(tmp_path, "train")


def test_a_table_without_test_rows_is_split_by_seed_and_its_pictures_keep_their_labels(tmp_path):
    rows = ["image_id,label"]
    for name in ("red", "green"):
        support.write_class(tmp_path / "data/train" / "images", support.pictures(name, 20))
        for path in sorted((tmp_path / "data/train/images").iterdir()):
            rows.append(f"{path.rename(tmp_path / f'data/train/{len(rows)}.png').stem},{name}")
    data = DataSettings(source="folders", path=write(tmp_path / "data", "", train_csv="\n".join(rows)), image_size=8)

    train, test = (sources.load(data, split, tmp_path / split) for split in ("train", "test"))

    assert len(train.labels) + len(test.labels) == 40 and 0 < len(test.labels) < 20
    for each in (train, test):
        assert [each.names[label] for label in each.labels] == [["red", "green"][x[0, 0].argmax()] for x in each.pixels]
