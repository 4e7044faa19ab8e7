from collections import Counter

import pytest


def test_labels_stay_text(write, imported):
    write("a.csv", "image,text,Class\n1,a,007\n2,b,NA\n3,c,\n")
    assert imported("classification", "a.csv")["label"] == ["007", "NA", None]


def test_no_labels_differs_from_unlabelled(write, write_json, imported):
    write("a.csv", 'image,text,tags\n1,a,x | y|x\n2,b,\n3,c,"[""x, y""]"\n')
    row = {"image": 4, "text": "d"}
    write_json("b.jsonl", row | {"labels": []}, row | {"labels": None}, row)
    labels = imported("multilabel", "a.csv", "b.jsonl")["labels"]
    assert labels == [["x", "y"], [], ["x, y"], [], None, None]


def test_commas_separate_labels_unless_other_rows_disagree(write, imported, refused):
    write("a.csv", 'image,text,labels\n1,a,"red, black"\n2,b,red\n')
    assert imported("multilabel", "a.csv")["labels"] == [["red", "black"], ["red"]]
    write("a.csv", 'image,text,labels\n1,a,"food, drink; toys"\n')
    assert imported("multilabel", "a.csv")["labels"] == [["food, drink", "toys"]]
    write("a.csv", 'image,text,labels\n1,a,"food, drink"\n2,b,toys|games\n')
    assert "line 2: 'food, drink' could be one label or several" in refused("multilabel", "a.csv")


@pytest.mark.parametrize(
    "cell", ["('a', 'b')", "{'a', 'b'}", "['a' 'b']", "[a, b]", "{a,b}", "a\nb", "a\uff0cb"]
)
def test_labels_as_programs_and_people_list_them(write, imported, cell):
    write("a.csv", f'image,text,labels\n1,x,"{cell}"\n2,y,"c (red, ripe)"\n')
    assert imported("multilabel", "a.csv")["labels"] == [["a", "b"], ["c (red, ripe)"]]


def test_a_text_does_not_decide_the_decimal_mark(write, imported):
    write("a.csv", 'image,text,value\n1,"1,5",1.250\n2,b,2.375\n')
    assert imported("regression", "a.csv")["value"] == [1.25, 2.375]


@pytest.mark.parametrize("form", ['{{"choices": {}}}', "{}"])
def test_labels_as_label_studio_wraps_them(write, imported, refused, form):
    def export(labels):
        write("a.tsv", f"image\ttext\tlabel\n1\ta\tx\n2\tb\t{form.format(labels)}\n")
        return "a.tsv"

    assert imported("classification", export('["y"]'))["label"] == ["x", "y"]
    assert imported("multilabel", export('["x","y"]'))["labels"] == [["x"], ["x", "y"]]
    assert "line 3: the label is a list of 2" in refused("classification", export("[1, 2]"))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,5", "20,25", "-1,5E+2"], [1.5, 20.25, -150]),
        (["1,234", "1.234", "1.234,5", "1\N{NO-BREAK SPACE}234,5"], [1.234, 1234, 1234.5, 1234.5]),
        (["1,234", "1.234", "1,234.5", "1,234,567"], [1234, 1.234, 1234.5, 1234567]),
        (["1.234", "7"], [1.234, 7]),
        (["(2,25)", "1.234-"], [-2.25, -1234]),
    ],
)
def test_the_other_rows_tell_a_decimal_mark_from_a_thousands_separator(
    write, imported, cells, values
):
    write("a.csv", "image;text;value\n" + "".join(f"1;a;{cell}\n" for cell in cells))
    assert imported("regression", "a.csv")["value"] == values


@pytest.mark.parametrize("others", [["7"], ["1,5", "1.5"]])
def test_a_number_that_stays_ambiguous_is_refused(write, refused, others):
    write("a.csv", "image;text;value\n" + "".join(f"1;a;{cell}\n" for cell in ["1,234", *others]))
    assert "line 2: the value is '1,234'. That could be 1234 or 1.234" in refused(
        "regression", "a.csv"
    )


def test_a_stored_number_is_never_read_by_the_tables_marks(write_json, imported):
    write_json("a.jsonl", *({"image": 1, "text": "a", "value": v} for v in (1.234, "1,5")))
    assert imported("regression", "a.jsonl")["value"] == [1.234, 1.5]


def test_values(write, imported):
    write("a.csv", "image,text,score\n1,a,\N{MINUS SIGN}1.5\n2,b,2E+3\n3,c,0\n4,d,\n")
    assert imported("regression", "a.csv")["value"] == [-1.5, 2000, 0, None]


@pytest.mark.parametrize("value", ["1,2,3", "nan", "1e999", "12%"])
def test_doubtful_values(write, refused, value):
    write("a.csv", f"image;text;value\n1;a;{value}\n")
    assert f"line 2: the value is {value!r}. Write a finite" in refused("regression", "a.csv")


def test_mm_imdb(write_json, imported, capsys):
    write_json("mm/split.json", {"train": ["001"], "dev": ["002"], "test": []})
    write_json("mm/dataset/001.json", {"plot": ["A", "Longer"], "genres": ["News", "Sci-Fi"]})
    assert imported("mm-imdb", "mm/split.json")["id"] == ["001"]
    out, err = capsys.readouterr()
    assert "002.json is not a file" in err
    assert "Read 2 examples: 1 written, 1 left out" in out
    write_json("mm/dataset/002.json", {"plot": ["B"], "genres": ["News"]})
    assert imported("mm-imdb", "mm") == {
        "id": ["001", "002"],
        "text": ["Longer", "B"],
        "images": [["001.jpeg"], ["002.jpeg"]],
        "split": ["train", "val"],
        "labels": [["Sci-Fi"], []],
    }
    assert "lose the genre News: 2" in capsys.readouterr().out


def test_real_movies(real_data, imported):
    table = imported("multilabel", real_data / "movies" / "movies.csv", "--column", "image=id")
    assert Counter(table["split"]) == {"train": 3810, "val": 651, "test": 1835}
    assert (table["images"][0], table["labels"][0]) == (["tt0084058"], ["Drama", "Romance"])
    assert len(set().union(*table["labels"])) == 20
