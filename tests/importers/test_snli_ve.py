from collections import Counter

import pytest


@pytest.mark.parametrize("image", ["Flickr30K_ID", "Flikr30kID"])
def test_official_rows(write_json, imported, capsys, image):
    row = {image: "12", "sentence1": "A premise", "sentence2": "A hypothesis"}
    write_json(
        "snli_ve_dev.jsonl",
        row | {"pairID": "a", "gold_label": "Neutral"},
        row | {"pairID": "b", "gold_label": "-"},
    )
    assert imported("snli-ve", "snli_ve_dev.jsonl") == {
        "id": ["a", "b"],
        "text": ["A hypothesis"] * 2,
        "images": [["12"]] * 2,
        "split": ["val"] * 2,
        "label": ["neutral", None],
    }
    assert "(1 unlabelled)" in capsys.readouterr().out


def test_numbered_labels_have_no_agreed_order(write, refused):
    write("a.csv", "image,hypothesis,label\n1,a,0\n")
    assert "the label is '0'. Write one of contradiction" in refused("entailment", "a.csv")


def test_real_snli_ve(real_data, imported):
    table = imported("snli-ve", real_data / "formats" / "snli-ve" / "sample_pairs.jsonl")
    first = [values[0] for values in table.values()]
    assert first[:3] == ["2248275918.jpg#2r1c", "A toddler sleeps outside.", ["2248275918"]]
    assert set(table["label"]) == {"contradiction", "entailment", "neutral"}


def test_real_e_snli_ve(real_data, imported):
    table = imported("entailment", *(real_data / "flickr8k").glob("esnlive_*.csv"))
    assert Counter(table["split"]) == {"val": 3217, "test": 4155}
    assert table["label"].count("neutral") == 769 + 1044
