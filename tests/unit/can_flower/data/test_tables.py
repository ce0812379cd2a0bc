"""Pictures that a table labels."""

import io
import json
import re

import openpyxl
import pytest

from can_flower.config import DataSettings
from can_flower.data import discovery, sources
from can_flower.errors import ChoiceError, InputError
from tests import support
from tests.support.trees import listed, listing, plant, told, understood

PICTURES = "images/01.jpg images/02.jpg images/03.JPG"
LABELLED = "mésange:images/02.jpg robin:images/01.jpg robin:images/03.JPG"
PLAIN = "file,label\n01.jpg,robin\n02.jpg,mésange\n03.JPG,robin\n"


def write(root, pictures=PICTURES, **tables):
    """``labels_csv=...`` writes ``labels.csv``."""
    plant(root, pictures)
    for name, text in tables.items():
        path = root / ".".join(name.rsplit("_", 1))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def workbook(merged="", **sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, text in sheets.items():
        sheet = book.create_sheet(name)
        for line in text.splitlines():
            sheet.append([int(cell) if cell.isdecimal() else cell or None for cell in line.split(",")])
    for cells in merged.split():
        sheet.merge_cells(cells)
    book.save(file)
    return file.getvalue()


def coco(labels):
    names = sorted({name for own in labels.values() for name in own})
    images = [{"id": len(labels) - at, "file_name": file, "width": 8} for at, file in enumerate(labels)]
    pairs = [(image["id"], 7 + names.index(name)) for image in images for name in labels[image["file_name"]]]
    annotations = [{"image_id": image, "category_id": category} for image, category in pairs]
    categories = [{"id": 7 + at, "name": name} for at, name in enumerate(names)]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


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
    "label studio": "annotation_id,choice,id,image\n1,mésange,1,/upload/1/3fa9c1d2-02.jpg\n"
    "2,robin,2,/upload/1/0b1c2d3e-03.JPG\n3,robin,3,/upload/1/99aa00ff-01.jpg",
    "numbered rows and addresses": "id,url,label\n1,https://x.example/%302.jpg,mésange\n"
    "2,https://x.example/03.JPG,robin\n3,https://x.example/01.jpg,robin",
    "signed addresses": "id,url,label\n1,https://x.example/02.jpg?key=a/b,mésange\n"
    "2,https://x.example/03.JPG?key=c,robin\n3,https://x.example/01.jpg#top,robin",
    "pasted together": PLAIN.replace("03.JPG", "file,label\n03.JPG"),
    "spellings": PLAIN.replace("03.JPG,robin", "03.JPG,Robin."),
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
        {"labels_xlsx": workbook(Sheet1=PLAIN)},
        {"birds_txt": PLAIN},
        {"meta/2024/tags_csv": PLAIN},
        {
            "project_json": json.dumps(
                [
                    {"id": 1, "image": "/upload/1/3fa9c1d2-02.jpg", "choice": "mésange"},
                    {"id": 2, "image": "/upload/1/3fa9c1d2-03.JPG", "choice": "robin"},
                    {"id": 3, "image": "/upload/1/3fa9c1d2-01.jpg", "choice": "robin"},
                ]
            )
        },
        {"labels_csv": PLAIN, "labels_xlsx": workbook(Sheet1=PLAIN)},
        {
            "annotations/instances_json": coco(
                {"01.jpg": ["robin", "robin"], "02.jpg": ["mésange"], "03.JPG": ["robin"]}
            )
        },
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
        ("file,author\n1.jpg,x\n2.jpg,x", "a:a/1.jpg b:b/2.jpg", "Not used: t.csv."),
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
        ({"labels_xlsx": "PK"}, "labels.xlsx cannot be read as a workbook"),
        ({"labels_xls": ""}, "labels.xls is in a format that is not read. Save it as .xlsx"),
        ({"labels_json": '{"01.jpg": "robin"}'}, "labels.json names pictures, and is not COCO's JSON"),
        ({"all_json": coco({"01.jpg": ["a", "b"]})}, "gives most pictures several classes"),
        (
            {"labels_csv": "left,right,label\n01.jpg,02.jpg,a"},
            "'left', 'right' name different pictures. Set data.file=",
        ),
        ({"labels_csv": "row,number,label\n1,2,a\n2,1,b"}, "'row', 'number' name different pictures. Set data.file="),
        ({"labels_csv": "id,image,label\n1,x_2.jpg,a\n2,x_1.jpg,b"}, "the numbers in 'id' may fit by chance"),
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
        ({"labels_csv": PLAIN, "labels (1)_csv": PLAIN.replace("robin", "wren")}, "label the pictures. Move one away"),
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


def test_a_workbook_may_have_numbers_merged_cells_and_a_sheet_for_each_split(tmp_path):
    book = workbook("B2:B3", Notes="Ringed in May", Test="photo,species\n2,wren", Train="photo,species\n1,robin\n3,")
    write(tmp_path, birds_xlsx=book)

    assert listed(tmp_path, "train") == "robin:images/01.jpg robin:images/03.JPG"
    assert listed(tmp_path, "test") == "wren:images/02.jpg"
    assert told(tmp_path) == ["Not used: birds.xlsx, sheet 'Notes', which names no picture."]


def test_coco_beside_each_split_names_the_pictures_without_one_label(tmp_path):
    train = coco({"1.jpg": ["a"], "2.jpg": ["a", "b"], "3.jpg": [], "4.jpg": ["b"]})
    tables = {"train/_annotations.coco_json": train, "valid/_annotations.coco_json": coco({"1.jpg": ["b"]})}
    write(tmp_path, "train/1.jpg train/2.jpg train/3.jpg train/4.jpg valid/1.jpg", **tables)

    assert (listed(tmp_path, "train"), listed(tmp_path, "test")) == ("a:train/1.jpg b:train/4.jpg", "b:valid/1.jpg")
    assert told(tmp_path) == [
        "train/_annotations.coco.json, line 3: 3.jpg has no label",
        "train/_annotations.coco.json: train/2.jpg has more than one class: a, b",
    ]


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        ("File,RelativePath,Species\n1.jpg,n\\c1,fox\n1.jpg,n\\c2,elk\n1.jpg,s\\c1,elk", "'RelativePath' and 'File'"),
        ("area,cam,name,class\nn,c1,1,fox\nn,c2,1,elk\ns,c1,1,elk", "'area' and 'cam' and 'name'"),
    ],
)
def test_the_folder_may_have_columns_of_its_own(tmp_path, table, columns):
    write(tmp_path, "n/c1/1.jpg n/c2/1.jpg s/c1/1.jpg", tags_csv=table)

    assert listed(tmp_path, "train") == "elk:n/c2/1.jpg elk:s/c1/1.jpg fox:n/c1/1.jpg"
    assert understood(tmp_path)[1].startswith(f"Table: tags.csv, with files in {columns}, classes in ")


@pytest.mark.parametrize(
    ("above", "table", "column"),
    [
        ("", "file,Tier\n1.jpg,fox\n2.jpg,elk\n3.jpg,elk", "tier"),
        ("", "1.jpg,fox\n2.jpg,elk\n3.jpg,elk", "2"),
        ("", "file,class,species\n1.jpg,x,fox\n2.jpg,x,elk\n3.jpg,x,elk", "species"),
        ("train/", "file,label\n1.jpg,fox\n2.jpg,elk\n3.jpg,elk", "label"),
    ],
)
def test_a_table_that_may_have_other_classes_than_the_folders_stops_until_the_user_chooses(
    tmp_path, above, table, column
):
    write(tmp_path, f"{above}a/1.jpg {above}a/2.jpg {above}b/3.jpg", tags_csv=table)

    with pytest.raises(ChoiceError, match=r"tags\.csv.* Set data\.label.*data\.label=folder"):
        listing(tmp_path, "train")
    assert listed(tmp_path, "train", label=column).replace(above, "") == "elk:a/2.jpg elk:b/3.jpg fox:a/1.jpg"
    assert listed(tmp_path, "train", label="folder").replace(above, "") == "a:a/1.jpg a:a/2.jpg b:b/3.jpg"


@pytest.mark.parametrize("table", [{"labels_xls": ""}, {"labels_mat": ""}, {"labels_csv": "file,label\nIMG_1.jpg,fox"}])
def test_a_file_of_labels_that_cannot_be_used_stops_until_the_user_chooses_the_folders(tmp_path, table):
    write(tmp_path, "a/1.jpg b/2.jpg", **table)

    with pytest.raises(ChoiceError, match=r"labels\..*data\.label=folder"):
        listing(tmp_path, "train")
    assert listed(tmp_path, "train", label="folder") == "a:a/1.jpg b:b/2.jpg"


def test_a_list_of_classes_is_not_taken_for_labels(tmp_path):
    write(tmp_path, [f"{'ab'[number % 2]}/{number}.jpg" for number in range(6)], classes_csv="id,class\n0,fox\n1,elk")

    assert [name for _, name in listing(tmp_path, "train").files] == ["a", "b"]
    assert told(tmp_path) == ["Not used: classes.csv."]


def test_the_settings_choose_the_columns_and_a_mistaken_one_is_named(tmp_path):
    write(tmp_path, "i/1.jpg i/2.jpg", eyes_csv="left,right,label,grade\n1.jpg,2.jpg,a,b")

    assert listed(tmp_path, "train", file="right", label="Grade") == "b:i/2.jpg"
    assert understood(tmp_path, file="right") == [
        "Layout: a table of labels in .. Test pictures: none.",
        "Table: eyes.csv, with files in 'right', classes in 'label'. Other columns: 'left', 'grade'.",
        "Groups: none found.",
    ]
    for changes in ({"file": "rigth"}, {"file": "left", "label": "grad"}, {"file": "left", "group": "patient"}):
        with pytest.raises(ChoiceError, match=f"data.{[*changes][-1]} "):
            listing(tmp_path, "train", **changes)


@pytest.mark.parametrize("label", ["patient_id", "folder"])
def test_no_server_can_make_classes_of_a_sites_ids(tmp_path, label):
    write(tmp_path, "ann/1.jpg bob/2.jpg", all_csv="file,patient_id,dx,class\n1.jpg,ann,a,x\n2.jpg,bob,b,x")

    def classes(label):
        data = DataSettings(source="folders", test_share=0, label=label)
        return [name for _, name in discovery.find_split(tmp_path, "train", data, secret=True).files]

    assert classes("dx") == ["a", "b"]
    with pytest.raises(InputError, match="may choose only among headings of classes"):
        classes(label)


def test_na_is_no_label_unless_the_user_says_so(tmp_path):
    write(tmp_path, labels_csv=PLAIN.replace("mésange", "NA"))

    assert listed(tmp_path, "train") == "robin:images/01.jpg robin:images/03.JPG"
    (remedy,) = re.findall(r"^1 rows of labels.csv have NA, .* 'data.spellings=(.*)'", "\n".join(told(tmp_path)), re.M)
    assert listed(tmp_path, "train", spellings=json.loads(remedy)).startswith("NA:images/02.jpg")


def test_a_list_of_addresses_and_a_runs_files_are_no_tables(tmp_path):
    others = {"urls_txt": "https://x.example/a.jpg\n" * 3, "runs/first/rounds_jsonl": '{"round": 1, "label": 2}'}
    write(tmp_path, "a/1.jpg b/2.jpg", **others)

    assert (listed(tmp_path, "train"), told(tmp_path)) == ("a:a/1.jpg b:b/2.jpg", ["Not used: runs, urls.txt."])


def test_the_only_other_column_has_the_classes_though_it_could_be_a_group(tmp_path):
    rows = [f"{number}.jpg,kind {number % 8}" for number in range(16)]
    write(tmp_path, [f"i/{number}.jpg" for number in range(16)], all_csv="\n".join(["file,animal", *rows]))

    assert len(listing(tmp_path, "train").files) == 8 and understood(tmp_path)[-1] == "Groups: none found."


@pytest.mark.parametrize(
    ("table", "changes"),
    [
        ("patient_id,label\n1,sick\n2,well\n3,sick\n4,well", {}),
        ("id,outcome\n1,sick\n2,well\n3,sick\n4,well", {"label": "outcome"}),
    ],
)
def test_a_row_may_label_a_folder_which_is_then_a_group(tmp_path, table, changes):
    write(tmp_path, "scans/01/1.jpg scans/01/2/1.jpg scans/02/1.jpg scans/03/1.jpg", patients_csv=table)

    found = listed(tmp_path, "train", **changes).replace("scans/", "")

    assert found == "sick:01/1.jpg sick:01/2/1.jpg sick:03/1.jpg well:02/1.jpg"
    assert understood(tmp_path, **changes)[-1].startswith("Groups: 3, by the column")
    assert "patients.csv, line 5: there is no 4/*" in told(tmp_path, **changes)


def test_a_row_for_each_folder_that_may_be_a_class_stops_until_the_user_chooses(tmp_path):
    write(tmp_path, "elk/1.jpg fox/2.jpg owl/3.jpg", kinds_csv="name,category\nelk,mammal\nfox,mammal\nowl,bird")

    with pytest.raises(ChoiceError, match=r"a row for each folder.*data\.label=COLUMN.*data\.label=folder"):
        listing(tmp_path, "train")
    assert listed(tmp_path, "train", label="category") == "bird:owl/3.jpg mammal:elk/1.jpg mammal:fox/2.jpg"
    assert listed(tmp_path, "train", label="folder") == "elk:elk/1.jpg fox:fox/2.jpg owl:owl/3.jpg"


def test_no_server_can_make_classes_of_the_folders_that_a_table_calls_patients(tmp_path):
    write(tmp_path, "ann/1.jpg bob/2.jpg cy/3.jpg", all_csv="patient,outcome\nann,a\nbob,b\ncy,a")

    with pytest.raises(InputError, match="may choose only among headings of classes"):
        discovery.find_split(tmp_path, "train", DataSettings(source="folders", label="folder"), secret=True)


def test_a_split_is_one_however_its_cells_are_typed(tmp_path):
    write(tmp_path, labels_csv="file,label,split\n01.jpg,robin,train\n02.jpg,mésange,Train.\n03.JPG,robin,\uff54rain")

    assert (listed(tmp_path, "train"), told(tmp_path)) == (LABELLED, [])
