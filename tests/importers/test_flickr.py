from collections import Counter

import pytest

TOKENS = '\ufeff1.jpg#0\t" Stop " , it says .\r\n\r\n2.jpg#0\tA #1 fan\r\n3.jpg#0\tA cat\r\n'


def test_token_file(write, imported):
    write("a.token", TOKENS)
    assert imported("flickr", "a.token") == {
        "id": ["1.jpg#0", "2.jpg#0", "3.jpg#0"],
        "text": ['" Stop " , it says .', "A #1 fan", "A cat"],
        "images": [["1.jpg"], ["2.jpg"], ["3.jpg"]],
        "split": ["train"] * 3,
    }


def test_official_lists_are_the_default(write, imported, capsys):
    write("a.token", TOKENS)
    write("Flickr_8k.trainImages.txt", "2.jpg\n")
    write("Flickr_8k.devImages.txt", "1.jpg\n")
    assert imported("flickr", "a.token")["split"] == ["val", "train", "unlisted"]
    assert "Flickr_8k.devImages.txt" in capsys.readouterr().err
    assert imported("flickr", "a.token", "--split", "test")["split"] == ["test"] * 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("4.jpg,A dog", "expected `name#n<TAB>caption`"),
        ("4.jpg#0\tA dog\tx", "expected"),
        ("4.jpg#0\t", "the caption is empty"),
    ],
)
def test_a_bad_line_is_named_and_left_out(write, imported, capsys, line, message):
    write("a.token", f"{TOKENS}{line}\n5.jpg#0\tA pig")
    assert len(imported("flickr", "a.token")["id"]) == 4
    out, err = capsys.readouterr()
    assert f"a.token, line 5: {message}" in err and "5 examples: 4 written, 1 left out" in out


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("title", ["", "image\tcaption\n", "Set #2\t\n\nimage#n\tcaption\n"])
def test_titles_and_delimiters(write, imported, capsys, title, delimiter):
    write("a.txt", f"{title}1.png#0\tA square\n1.png#1\tA red box\n".replace("\t", delimiter))
    assert imported("flickr", "a.txt")["text"] == ["A square", "A red box"]
    assert ("before the first caption" in capsys.readouterr().out) == bool(title)


def test_a_code_page(tmp_path, imported):
    (tmp_path / "a.txt").write_text("1.png#0\tA café", encoding="cp1252")
    assert imported("flickr", tmp_path / "a.txt", "--encoding", "cp1252")["text"] == ["A café"]


def test_a_plain_table_is_sent_to_its_format(write, refused):
    write("a.txt", "image,caption\n1.png,A #1 fan\n")
    assert "uniter import captions" in refused("flickr", "a.txt")


def test_real_flickr8k(real_data, imported):
    source = real_data / "flickr8k" / "Flickr8k.token.txt"
    table, lines = imported("flickr", source), source.read_text().splitlines()
    assert table["text"] == [line.split("\t")[1].strip() for line in lines]
    assert Counter(table["split"]) == {"train": 30000, "val": 5000, "test": 5000, "unlisted": 460}
