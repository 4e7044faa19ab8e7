def test_restval_trains(write_json, imported):
    images = [
        {"filename": f"{n}.jpg", "split": split, "sentences": [{"raw": "A dog.\n", "sentid": n}]}
        for n, split in enumerate(["restval", "val", "test"])
    ]
    write_json("a.json", {"images": images})
    assert imported("karpathy", "a.json") == {
        "id": ["0", "1", "2"],
        "text": ["A dog."] * 3,
        "images": [["0.jpg"], ["1.jpg"], ["2.jpg"]],
        "split": ["train", "val", "test"],
    }


def test_an_empty_sentence_does_not_block_the_rest(write_json, imported, capsys):
    sentences = [{"raw": raw, "sentid": n} for n, raw in enumerate(["", "A dog."])]
    write_json(
        "a.json", {"images": [{"filename": "1.jpg", "split": "val", "sentences": sentences}]}
    )
    assert imported("karpathy", "a.json")["id"] == ["1"]
    assert "1 written, 1 left out" in capsys.readouterr().out


def test_ids_that_repeat_across_sources_and_their_remedy(write_json, imported, refused):
    image = {"filename": "1.jpg", "split": "val", "sentences": [{"raw": "A", "sentid": 5}]}
    write_json("a.json", {"images": [image]})
    assert "--column id=" in refused("karpathy", "a.json", "a.json")
    assert imported("karpathy", "a.json", "a.json", "--column", "id=")["id"] == ["0", "1"]


def test_real_karpathy(real_data, imported):
    table = imported("karpathy", real_data / "formats/karpathy/dataset_flickr8k_subset.json")
    assert table["images"] == [["2513260012_03d33305cf.jpg"]] * 5
    assert table["text"][1] == "Black dog chasing brown dog through snow"
