def test_regions(write_json, imported, capsys):
    regions = [{"region_id": 5, "phrase": "a clock"}, {"region_id": 6, "phrase": " "}]
    older = [{"id": 7, "phrase": "a van"}]
    write_json("a.json", [{"regions": regions, "id": 1}, {"id": 2, "regions": older}])
    assert imported("visual-genome", "a.json") == {
        "id": ["5", "7"],
        "text": ["a clock", "a van"],
        "images": [["1.jpg"], ["2.jpg"]],
        "split": ["train"] * 2,
    }
    assert "1 examples because their phrase is empty" in capsys.readouterr().out


def test_flawed_records_do_not_block_the_rest(write_json, imported, capsys):
    regions = [{"region_id": 5}, {"region_id": 6, "phrase": "a van"}]
    write_json("a.json", [{"id": 1}, {"id": 2, "regions": regions}])
    assert imported("visual-genome", "a.json")["id"] == ["6"]
    assert "1 written, 2 left out" in capsys.readouterr().out


def test_another_of_its_files(write_json, refused):
    write_json("a.json", [{"id": 1, "qas": []}])
    assert "a.json, [0] has no 'regions'" in refused("visual-genome", "a.json")
