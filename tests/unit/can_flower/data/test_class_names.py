# ruff: noqa: RUF001

import shlex

import pytest

from can_flower.config import DataSettings
from can_flower.data import twins
from can_flower.data.class_names import Naming
from can_flower.errors import InputError
from server_app.settings.reading import parse_overrides

SAME = [
    ("1", ["1.0", "1.00", "1,0", "１", "1.", "1E+00", "1.000000000000000000e+00"]),
    ("-3", ["-3.0", "−3"]),
    (
        "robin",
        ["robin.", "robin,", "ｒｏｂｉｎ", "ro\x00bin", "robin\x7f", "\ufeffrobin", "rob\u00adin\u200b", "'robin'"],
    ),
    ("dog", ["Dog", "DOG", " dog\t", "dog\u00a0", "\x1b[32mdog\x1b[0m"]),
    ("no", ["No", "NO"]),
    ("t1", ["T1"]),
    ("blue jay", ["blue_jay", "blue-jay", "blue  jay", "blue\njay", "blue\u3000jay", "Blue Jay."]),
    ("cooper's hawk", ["Cooper’s Hawk"]),
    ("ガ", ["ｶﾞ", "ガ。"]),
]
DISTINCT = [
    ["C", "C++", "C#", "c"],
    ["1", "1.1", "1.10", "10", "-1", "01", "1,000", "1-1", "1 1", "11"],
    ["A", "A+", "A-", "A'", "a_", "_a", "a"],
    ["AA", "Aa", "aa"],
    ["x2", "x²", "ℂ", "C"],
    [".", ",", "!", "...", "-", "_", "?"],
    ["<5", ">5", "5", "5%", "5+"],
]


@pytest.mark.parametrize(("name", "others"), SAME)
def test_what_is_plainly_the_same_is_one_class_under_its_plainest_spelling(name, others):
    assert set(Naming().names_of([*others, name]).values()) == {name}


@pytest.mark.parametrize("labels", DISTINCT)
def test_labels_that_mean_different_things_stay_apart(labels):
    assert list(Naming().names_of(labels).values()) == labels


def test_a_class_keeps_its_only_spelling_or_takes_its_most_frequent():
    names = Naming().names_of(["Acer sp.", "2.0", "wren", "Wren", "Wren", "owl\x1b "])

    assert list(names.values()) == ["Acer sp.", "2.0", "Wren", "Wren", "owl"]


def test_a_runs_classes_keep_their_names_even_where_the_rule_would_join_or_drop_them():
    naming = Naming(classes=["1", "1.0", "Robin.", "NA"], aliases={"wren": "NA"})

    assert list(naming.names_of(["1.0", "1", "robin", "WREN"]).values()) == ["1.0", "1", "Robin.", "NA"]
    assert naming.reading(DataSettings()).spellings == [["1"], ["1.0"], ["NA"]]


def test_spellings_join_labels_and_keep_them_apart():
    naming = Naming([["elephant", "elefant"], ["CO"], ["Co"]])

    assert list(naming.names_of(["Elefant", "CO", "Co", "Co."]).values()) == ["elephant", "CO", "Co", "Co"]


def test_spellings_lead_to_the_name_that_the_run_has():
    naming = Naming([["elephant", "elefant"], ["CO"], ["Co"]], classes=["Elefant", "CO"])

    assert list(naming.names_of(["elephant", "Co"]).values()) == ["Elefant", "Co"]


def test_a_label_in_two_classes_is_refused():
    with pytest.raises(InputError, match=r"data\.spellings: the label 'b' is empty, or is given twice"):
        DataSettings.parse({"spellings": [["a", "b"], ["b"]]}, "data.")


@pytest.mark.parametrize("cell", ["NA", " NA ", "NaN", "nan", "#N/A", "NULL", "<NA>", "#REF!", "\\N"])
def test_the_mark_of_an_empty_cell_is_no_label_unless_it_is_declared(cell):
    assert Naming().is_missing(cell)
    assert not Naming([[cell.strip()]]).is_missing(cell)


def test_words_that_look_like_such_marks_are_labels():
    assert not any(map(Naming().is_missing, ["Na", "none", "None", "0", "-", "naan"]))


@pytest.mark.parametrize(
    "pair",
    [
        ("elefant", "elephant"),
        ("gray heron", "grey heron"),
        ("cat", "cats"),
        ("dgo", "dog"),
        ("cafe", "café"),
        ("BlueJay", "blue jay"),
        ("01", "1"),
        ("robin", "robin?"),
    ],
)
def test_near_twins_are_found_among_many_classes(pair):
    many = [f"{pair[0][0]} {number}" for number in range(100, 200)]

    assert twins.twins([*many, *pair]) == [pair]


def test_names_that_differ_on_purpose_are_no_twins():
    names = "cat car male female normal abnormal mouse house type_a type_b class1 class2 1.1 1.10 C C++ A+ A- 11 1_1"

    assert twins.twins([*names.split(), "early blight", "late blight"]) == []


def test_letters_of_both_cases_are_twins_only_across_sources():
    assert twins.warnings([["a", "A"], ["a"]]) == []
    assert "'A' and 'a'" in twins.warnings([["a"], ["A"]])[0]


@pytest.mark.parametrize("label", ["scab rust", "rust;scab", "scab and rust", "scab frog_eye"])
def test_a_label_of_several_classes_is_named(label):
    (warning,) = twins.warnings([["scab", "rust", "frog_eye", label]])

    assert repr(label) in warning


@pytest.mark.parametrize("names", [["it's, [a] elefant", "it's, [a] elephant"], ["scab", "rust", "scab rust"]])
def test_the_remedy_can_be_pasted_into_a_shell_and_keeps_earlier_spellings(names):
    (warning,) = twins.warnings([names], [["NA"]])

    spellings = parse_overrides(shlex.split(warning[warning.index("'data.spellings") :]), None)["data.spellings"]

    assert spellings[0] == ["NA"]
    assert len(set(Naming(spellings).names_of(names).values())) == len(names) - 1
