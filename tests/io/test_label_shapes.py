import logging
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest

import entail_logic as el
from entail_logic.io.datasets.loader import load_features

EXPECTED = {"river": [1, 0, 0, 0], "sea": [0, 1, 0, 0], "water": [1, 1, 1, 0]}
IDS = ["007", "NA", "c", "d"]
CLEAN = "id,river,sea,water\n007,1,0,1\nNA,0,1,1\nc,0,0,1\nd,0,0,0\n"

SHAPES = {
    "clean": CLEAN,
    "words": "id,river,sea,water\n007,Yes,FALSE,1.0\nNA,no,true,1\nc,n,False,1\nd,NO ,false,0.0\n",
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "notepad": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "spaces": CLEAN.replace(",", " , "),
    "empty rows": CLEAN.replace("\nc", "\n\n,,,\n   \nc") + ",,,\n\n",
    "title": "Tags, second try\n\n" + CLEAN.replace(",", ";"),
    "padded title": "Tags,,,\n,,,\nDetails,Values,,\n" + CLEAN,
    "export details": "Model,v2,final\nDate,2024\n\n" + CLEAN,
    "comment": "# id, and a column each for river, sea, water\n" + CLEAN,
    "excel hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "bars": "id,tags\n007,river|water\nNA,water | sea\nc,water\nd,\n",
    "commas": 'id,tags\n007,"river, water"\nNA,"sea,water,"\nc,water\nd,\n',
    "commas in semicolons": "id;keywords\n007;river,water\nNA;sea,water\nc;water\nd;\n",
    "spaced tags": "id,tags\n007,river water\nNA,sea water\nc,water\nd,\n",
    "printed lists": "id,tags\n007,\"['river', 'water']\"\nNA,['sea' 'water']\nc,['water']\nd,[]\n",
    "long": "item,label\n007,river\nNA,sea\n007,water\nNA,water\nc,water\nc,water\nd,\n",
    "long with values": (
        "id,label,value\n007,river,1\n007,sea,0\n007,water,1\nNA,sea,1\nNA,water,1\nc,water,1\n"
        "d,sea,0\n"
    ),
    "json lines": (
        '{"id": "007", "labels": ["river", "water"]}\n{"labels": ["water", "sea"], "id": "NA"}\n\n'
        '{"id": "c", "labels": ["water"]}\n{"id": "d", "labels": []}\n'
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_labels(write_file, shape):
    options = {"separator": " "} if shape == "spaced tags" else {}
    data = el.load_dataset(write_file(SHAPES[shape]), **options)
    assert data.Y.to_dict("list") == EXPECTED
    assert list(data.ids) == IDS
    assert data.X.shape == (4, 0)


def test_parquet_with_columns_with_lists_and_as_a_directory(tmp_path):
    wide = pd.DataFrame(EXPECTED).astype({"river": bool, "sea": "int8", "water": float})
    wide.to_parquet(tmp_path / "wide.parquet")
    lists = pd.DataFrame({"topics": [list(row.index[row == 1]) for _, row in wide.iterrows()]})
    lists.to_parquet(tmp_path / "lists.parquet")
    (tmp_path / "parts").mkdir()
    wide[:1].to_parquet(tmp_path / "parts" / "part.2.parquet")
    wide[1:].to_parquet(tmp_path / "parts" / "part.10.parquet")
    for name in ("wide.parquet", "lists.parquet", "parts"):
        assert el.load_dataset(tmp_path / name).Y.to_dict("list") == EXPECTED


def test_a_workbook_with_a_cover_sheet_and_a_title(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Exported on Monday"])
    worksheet = workbook.create_sheet("Tags")
    for row in [["Photos"], [], ["id", *EXPECTED], *zip(IDS, *EXPECTED.values(), strict=True)]:
        worksheet.append(row)
    worksheet["B4"] = True
    workbook.save(path := tmp_path / "tags.xlsx")
    assert el.load_dataset(path).Y.to_dict("list") == EXPECTED
    with pytest.raises(el.EntailError, match='Did you mean "Tags"'):
        el.load_dataset(path, sheet="Tag")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_extreme_classification_text(write_file, ending):
    text = "4 3 4\n0,2 0:0.5 2:1\n1,2 1:2\n 0:1\n\n".replace("\n", ending)
    data = el.load_dataset(write_file(text, "train.txt"))
    assert data.Y.to_numpy().tolist() == [[1, 0, 1, 0], [0, 1, 1, 0], [0] * 4, [0] * 4]
    assert data.X.tolist() == [[0.5, 0, 1], [0, 2, 0], [1, 0, 0], [0, 0, 0]]


def test_a_lone_column_of_tags_keeps_its_empty_rows(write_file):
    data = el.load_dataset(write_file("tags\nriver,water\n\nsea,water\n\n"))
    assert data.Y.to_numpy().tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 1]]


def test_a_column_that_counts_the_rows_is_no_feature(write_file):
    data = el.load_dataset(write_file("photo,key,a\n1,7,1\n2,7,0\n3,4,0\n4,9,1\n"))
    assert (data.ids.name, data.feature_names) == ("photo", ("key",))


def test_lists_of_zeros_and_ones_are_flags_and_other_numbers_are_tags(write_file):
    flags = el.load_dataset(write_file('{"labels": [1, 0, 0]}\n{"labels": [0, 1, 1]}\n'))
    assert flags.Y.to_dict("list") == {"0": [1, 0], "1": [0, 1], "2": [0, 1]}
    tags = el.load_dataset(write_file('{"labels": [10, 2]}\n{"labels": [2]}\n'))
    assert tags.Y.to_dict("list") == {"2": [1, 1], "10": [1, 0]}


def test_a_repeated_id_does_not_make_lists_long_form(write_file):
    data = el.load_dataset(write_file("user_id,tags\n1,a;b\n1,a\n2,b\n"))
    assert data.Y.to_dict("list") == {"a": [1, 1, 0], "b": [1, 0, 1]}
    long = el.load_dataset(write_file('id,label\n1,"cats, wild"\n1,big dogs\n2,big dogs\n'))
    assert long.Y.to_dict("list") == {"big dogs": [1, 1], "cats, wild": [1, 0]}


def test_spellings_of_a_tag_are_one_label(write_file):
    path = write_file("id,tags\n1,café|sea\n2,cafe\u0301|Sea\n3,café|sea.\n4,sea\n")
    with pytest.warns(el.EntailWarning, match="exact_tags="):
        assert el.load_dataset(path).Y.sum().to_dict() == {"café": 3, "sea": 4}
    assert len(el.load_dataset(path, exact_tags=True).labels) == 5


def test_parts_may_use_different_tags_but_not_different_columns(write_file):
    tagged = write_file("id,tags\n1,a|b\n", "1.csv"), write_file("id,tags\n2,c|b\n", "2.csv")
    assert el.load_dataset(*tagged).Y.to_dict("list") == {"a": [1, 0], "b": [1, 1], "c": [0, 1]}
    wide = (
        write_file("a,b\n1,0\n", "1.csv"),
        write_file("b,a\n1,0\n", "2.csv"),
        write_file("a,c\n1,0\n", "3.csv"),
    )
    assert el.load_dataset(wide[:2]).Y.to_dict("list") == {"a": [1, 0], "b": [0, 1]}
    with pytest.raises(el.EntailError, match='lacks the label "c"'):
        el.load_dataset(wide)


def test_features_are_encoded_and_can_be_loaded_again(write_file, caplog):
    path = write_file(
        "photo_id;size;colour;caption;a;b\n1;1,5;red;one;1;0\n2;;blue;two;0;1\n"
        "3;NA;red;three\0;1;1\n4;-2;red;four;0;0\n"
        + "".join(f"{n};1;{('red', 'blue')[n % 2]};c{n};0;0\n" for n in range(5, 15))
    )
    with caplog.at_level(logging.INFO):
        data = el.load_dataset(path)
    assert '2 labels: "a", "b"' in caplog.text
    assert data.feature_names == ("size", "colour=blue", "colour=red")
    np.testing.assert_array_equal(
        data.X[:4], [[1.5, 0, 1], [np.nan, 1, 0], [np.nan, 0, 1], [-2, 0, 1]]
    )
    new = load_features(
        write_file("Colour,size,photo_id\nblue,3,09\ngreen,4,10\n"), data.feature_names
    )
    assert (new.X.tolist(), list(new.ids)) == ([[3, 1, 0], [4, 0, 0]], ["09", "10"])
    with pytest.raises(el.EntailError, match='lacks the feature "size"'):
        load_features(write_file("colour,sise\nred,1\n"), data.feature_names)


@pytest.mark.parametrize("cells", [("1", "2", "oops"), ('"1,234"', "2", "3")])
def test_an_unreadable_feature_stops_only_those_who_need_it(write_file, cells):
    data = el.load_dataset(
        write_file("size,a\n5,1\n7,1\n" + "".join(f"{cell},0\n" for cell in cells))
    )
    assert data.labels == ("a",)
    with pytest.raises(el.EntailError, match=r'data row \d: "size"'):
        _ = data.X


@pytest.mark.parametrize(
    ("text", "message", "options", "labels"),
    [
        ("member,age,a,b\n1,30,1,0\n0,41,0,1\n", 'labels="a:b"', {"labels": "a:b"}, "ab"),
        ("age,is_old,a,b\n30,0,1,0\n81,1,0,1\n", "two kinds", {"labels": "a,b"}, "ab"),
        ("age,smokes,a\n30,yes,1\n41,no,0\n", "different ways", {"labels": "a"}, "a"),
        ("w,y_a,y_b\n1,0,1\n0,1,0\n", "two kinds", {"labels": "y_*"}, ["y_a", "y_b"]),
        ("a,b\n1,0\n0,\n", 'line 3, column "b" is empty', {"empty_as_zero": True}, "ab"),
        ("Ticks,,\na,b,c\nx,,\n,,x\n", "empty_as_zero=", {"empty_as_zero": True}, "abc"),
        ("a,b\n1,0\n0,1\n0,1\n1,2\n", 'line 5, column "b" is "2"', {"labels": ["a"]}, "a"),
        ("a,b\n1,0\n0,?\n0,?\n1,1\n", 'line 3, column "b" is "?"', {"labels": ["a"]}, "a"),
        ("a,b\n1,0\n0,-1\n0,-1\n1,1\n", 'column "b" is "-1"', {"labels": ["a"]}, "a"),
        ("id,tags,seen\n1,a|b,1\n2,a,0\n", "tags=", {"tags": "tags"}, "ab"),
        ("id,x,y\n1,a|b,p\n2,a,q\n", "tags=", {"tags": "x"}, "ab"),
        ("id,tags\n1,a;b|c\n2,c\n", "separator=", {"separator": "|"}, ["a;b", "c"]),
        ("tags\na b c\na b\nb c\na\n", "separator=", {"separator": " "}, "abc"),
        ('{"tags": ["a"]}\n{"tags": null}\n', "line 2", {"empty_as_zero": True}, "a"),
        ("é,b\n1,0\n".encode("cp1252"), "encoding=", {"encoding": "cp1252"}, "éb"),
        ("é\tb\n1\t0\n".encode("utf-16"), "encoding=", {"encoding": "utf-16"}, "éb"),
    ],
)
def test_ambiguity_is_an_error_that_its_option_settles(write_file, text, message, options, labels):
    with pytest.raises(el.EntailError, match=re.escape(message)):
        el.load_dataset(write_file(text))
    assert el.load_dataset(write_file(text), **options).labels == tuple(labels)


def test_a_blank_column_at_the_edge_is_left_out_with_a_warning(write_file):
    with pytest.warns(el.EntailWarning, match='"c" has no values'):
        assert el.load_dataset(write_file("a,b,c\n1,0,\n0,1,\n")).labels == ("a", "b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b", "no rows"),
        ("a,b,a\n1,0,1\n", 'columns 1 and 3 are both called "a"'),
        ("id,b\nx,1,0\ny,0,1\nz,1,1\n", "has 3 cells, but the header has 2"),
        ("a,b\nkg,m\n1,0\n0,1\n", 'line 2, column "a" is "kg"'),
        ("a,b\n1,0\n\na,b\n0,1\n", 'line 4, column "a" is "a"'),
        ("x7,1,0\nx8,0,1\n", "no header"),
        ("a,b\n1,0\n\n1\n0,1\n", "line 4"),
        ('a,b,note\n1,0,"5 inch\n0,1,x\n', "quotes come in pairs"),
        ('{"tags": []}\n{"tags": [}\n', "line 2 is not JSON"),
        ('["a", ' + "[" * 100_000, "not JSON"),
        ('{"tags": ["\\ud800"]}', "not UTF-8"),
        ("2 1 2\n0,5 0:1\n1 0:1\n", "label 5"),
        ("3 1 2\n0 0:1\n", "should have 3"),
        (b"PK\x03\x04 and no more", "as a workbook"),
        (b"PAR1\x15 and no more", "as Parquet"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_broken_file_is_refused_with_its_cause(write_file, text, message):
    with pytest.raises(el.EntailError, match=re.escape(message)):
        el.load_dataset(write_file(text))


def test_random_tables_survive_every_dialect(write_file):
    rng = np.random.default_rng(0)
    for _ in range(30):
        Y = pd.DataFrame(
            rng.integers(2, size=(rng.integers(2, 30), 3)), columns=["a", "b c", "d,é"]
        )
        table = Y.assign(
            size=rng.random(len(Y)), text=rng.choice(['"q"', "a;b, c", "1\n2"], len(Y))
        )
        separator = rng.choice([",", ";", "\t"])
        text = table.to_csv(
            sep=separator,
            decimal="." if separator == "," else rng.choice([",", "."]),
            index=rng.random() < 0.5,
            lineterminator=rng.choice(["\n", "\r\n"]),
        )
        data = el.load_dataset(write_file(rng.choice(["", "A title\n\n"]) + text))
        pd.testing.assert_frame_equal(data.Y.reset_index(drop=True), Y)
        np.testing.assert_array_equal(data.X[:, 0], table["size"])


def test_a_feature_that_is_nearly_always_zero_is_no_mistyped_label(write_file):
    rows = "".join(f"{0.25 * (n == 7)},{n / 7},{n % 2},{int(n % 3 == 0)}\n" for n in range(60))
    data = el.load_dataset(write_file("corner,centre,a,b\n" + rows))
    assert (data.labels, data.feature_names) == (("a", "b"), ("corner", "centre"))
