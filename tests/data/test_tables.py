"""Labels in CSV files as spreadsheets save them."""

import shutil
from pathlib import Path

import pytest

from slimcut import SlimcutError
from slimcut.data.sources import Labels, open_data
from tests.shapes import write_pictures

COLUMN = ["cat", "dog"] * 4


@pytest.fixture
def root(tmp_path):
    write_pictures(tmp_path, 8)
    return tmp_path


def table(root, heading, cells, name="images/{:03}.png", separator=",", end="\n", encoding="utf-8", first=""):
    lines = [f"file{separator}{heading}"] * bool(heading) + [
        f"{name.format(at)}{separator}{each}" for at, each in enumerate(cells)
    ]
    (root / "labels.csv").write_bytes((first + end.join(lines) + end).encode(encoding))
    return root


def read(root, **labels):
    """The task, the classes, and the label of each image in the order of their names."""
    dataset = open_data(str(root), labels=Labels(**labels))
    pairs = [
        pair for part in (dataset.train, dataset.test) for pair in zip(part.pictures, part.labels.tolist(), strict=True)
    ]
    return dataset.task, dataset.classes, [label for _, label in sorted(pairs, key=lambda pair: Path(pair[0]).name)]


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"encoding": "utf-8-sig", "end": "\r\n", "separator": ";"},
        {"encoding": "utf-16", "separator": "\t"},
        {"separator": " , ", "end": ",,\r\n,,,\r\n"},
        {"separator": ";", "first": "sep=;\n"},
        {"name": "images\\{:03}.png"},
        {"name": "{:03}.PNG"},
        {"name": "{:03}"},
        {"first": "Our pets\n\n"},
    ],
)
def test_each_way_of_saving_gives_the_same_classes(root, how):
    assert read(table(root, "kind", COLUMN, **how)) == ("classify", ("cat", "dog"), [0, 1] * 4)


@pytest.mark.parametrize(
    ("heading", "cells", "separator", "task", "classes", "labels"),
    [
        ("", ["cat", "dog"], ",", "classify", ("cat", "dog"), [0, 1]),
        ("label", ["10", "9"], ",", "classify", ("9", "10"), [1, 0]),
        ("id,label,note", ["7,cat,a", "8,dog,"], ",", "classify", ("cat", "dog"), [0, 1]),
        ("cat,dog", ["1,0", "0,1"], ",", "classify", ("cat", "dog"), [0, 1]),
        ("name", ['"tench, Tinca"', "Ankle boot"], ",", "classify", ("Ankle boot", "tench, Tinca"), [1, 0]),
        ("cat,dog", ["TRUE,x", "FALSE,"], ",", "multilabel", ("cat", "dog"), [[1, 1], [0, 0]]),
        ("labels", ["cat;dog", ""], ",", "multilabel", ("cat", "dog"), [[1, 1], [0, 0]]),
        ("labels", ['"cat, dog"', "dog"], ",", "multilabel", ("cat", "dog"), [[1, 1], [0, 1]]),
        ("labels", ["\"['cat', 'dog']\"", "[]"], ",", "multilabel", ("cat", "dog"), [[1, 1], [0, 0]]),
        ("weight", ["1.5", "-2e3"], ",", "regress", ("weight",), [[1.5], [-2000]]),
        ("x;y", ["1,5;3", "1,250;4"], ";", "regress", ("x", "y"), [[1.5, 3], [1.25, 4]]),
        ("x;y", ["1.200;\u22120,5", "1 300;4"], ";", "regress", ("x", "y"), [[1200, -0.5], [1300, 4]]),
        ("price", ['"1,250.5"', '"2,000"'], ",", "regress", ("price",), [[1250.5], [2000]]),
    ],
)
def test_the_labels_tell_the_task(root, heading, cells, separator, task, classes, labels):
    assert read(table(root, heading, cells * 4, separator=separator)) == (task, classes, labels * 4)


@pytest.mark.parametrize(
    ("heading", "cells", "task", "classes"),
    [("age", ["31", "45"], "regress", ("age",)), ("tags", ["haze road", "road"], "multilabel", ("haze", "road"))],
)
def test_ambiguous_labels_ask_for_the_task(root, heading, cells, task, classes):
    with pytest.raises(SlimcutError, match=f"--task classify or --task {task}"):
        read(table(root, heading, cells * 4))
    assert read(root, task=task)[:2] == read(root, hint=task)[:2] == (task, classes)


def test_columns_are_chosen_by_name(root):
    with pytest.raises(SlimcutError, match="--columns"):
        read(table(root, "kind,kg", ["cat,1.5", "dog,9"] * 4))
    assert read(root, columns=("kg",))[:2] == ("regress", ("kg",))


def test_an_image_on_several_rows_has_all_their_labels(root):
    with (table(root, "label", COLUMN) / "labels.csv").open("a") as file:
        file.write("images/000.png,dog\n")
    assert read(root)[2][:2] == [[1, 1], [0, 1]]


def test_splits_come_from_a_column_or_from_the_files_names(root):
    dataset = open_data(
        str(table(root, "label,Split", ["cat,train", "dog,Train", "cat,valid", "dog,test"] * 2) / "labels.csv")
    )
    assert [len(each) for each in (dataset.train, dataset.val, dataset.test)] == [4, 2, 2]
    (root / "labels.csv").unlink()
    shutil.copytree(root / "images", root / "test")
    (root / "images").rename(root / "train")
    for split, count in (("train", 6), ("test", 2)):
        (table(root, "label", COLUMN[:count], "{:03}.png") / "labels.csv").rename(root / f"{split}_labels.csv")
    dataset = open_data(str(root))
    assert [Path(each).parent.name for each in (*dataset.train.pictures, *dataset.test.pictures)] == ["train"] * 6 + [
        "test"
    ] * 2


@pytest.mark.parametrize(
    ("heading", "cells", "how", "message"),
    [
        ("label", [*COLUMN, "cat"], {}, r"Row 10 of .*labels.csv names 'images/008.png', but there is no such image"),
        ("label", ["cat", "dog", "", "dog"], {}, "Row 4 of .* does not give exactly one class"),
        ("kg", ["1.5", "2", "n/a", "3", "4", "5", "6", "7"], {}, "Row 4 of .* has 'n/a' under 'kg'"),
        ("kg", ["1.5", "2", "", "3"], {}, "Row 4 of .* has '' under 'kg'"),
        ("kg", ["1,250", "2,500"], {"separator": ";"}, "decimals or thousands"),
        ("label", ["cat", "cat,dog"], {}, "Column 3 of .* has no heading"),
        ("label", ["café", "thé"], {"encoding": "cp1252"}, "CSV UTF-8"),
        ("label", COLUMN, {"name": "elsewhere/{}.jpg"}, "No column of .* names images"),
    ],
)
def test_a_bad_table_is_explained(root, heading, cells, how, message):
    with pytest.raises(SlimcutError, match=message):
        read(table(root, heading, cells, **how))


def test_class_folders_beside_a_table_stay_class_folders(folders, tmp_path):
    (data := shutil.copytree(folders, tmp_path / "data")).joinpath("notes.csv").write_text("a,b\n1,2\n")
    assert open_data(str(data)).classes == ("Bag", "Sneaker", "Trouser")
    shutil.rmtree(data / "train" / "Bag")
    with pytest.raises(SlimcutError, match="'Bag' is in the test split"):
        open_data(str(data))


def test_folders_that_only_hold_images_are_no_classes(root):
    shutil.copytree(root / "images", root / "test_images")
    (root / "images").rename(root / "train_images")
    assert read(table(root, "label", COLUMN, "train_images/{:03}.png"))[1] == ("cat", "dog")


def test_the_folders_of_the_images_give_the_splits(root):
    for at, path in enumerate(sorted((root / "images").iterdir())):
        (folder := root / "images" / ("val" if at > 5 else "train")).mkdir(exist_ok=True)
        path.rename(folder / path.name)
    dataset = open_data(str(table(root, "label", COLUMN, "{:03}.png")))
    assert (len(dataset.train), len(dataset.val), dataset.test) == (6, 2, None)
