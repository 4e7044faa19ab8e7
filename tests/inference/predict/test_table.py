import csv
import json
import shutil
import subprocess
import sys

import pytest

from uniter.cli.main import main
from uniter.errors import UniterError
from uniter.extract import Detector, SuppliedBoxes
from uniter.inference.table import predict_table


def read(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.fixture
def detected(monkeypatch):
    """The images that went through a detector."""
    seen, call = [], Detector.__call__

    def counting(self, images, boxes):
        seen.extend(images)
        return call(self, images, boxes)

    monkeypatch.setattr(Detector, "__call__", counting)
    return seen


def test_photos_paths_and_a_store_agree(album, predictor, same, detected, tmp_path):
    predict_table(predictor, album.table, tmp_path / "photos.jsonl", images=[album.photos])
    assert len(detected) == 6
    predict_table(predictor, album.table, tmp_path / "store.jsonl", features=[album.features])
    rows = read(tmp_path / "photos.jsonl")
    assert rows == read(tmp_path / "store.jsonl")
    assert [(row["line"], row["image"], row["text"]) for row in rows] == [
        (line, image, text) for line, (image, text, _) in enumerate(album.rows, 2)
    ]
    same([rows[4]["predictions"]], [predictor(album.photos / rows[4]["image"], rows[4]["text"])])

    folder = shutil.copytree(album.photos, tmp_path / "beside")
    predict_table(predictor, shutil.copy(album.table, folder), tmp_path / "paths.jsonl")
    assert rows == read(tmp_path / "paths.jsonl")
    assert not list(tmp_path.glob(".*"))


def test_supplied_boxes(album, predictor, same, tmp_path):
    (tmp_path / "boxes.csv").write_text("image,x1,y1,x2,y2\n1.png,0,0,40,30\n3.png,5,5,20,40\n")
    (tmp_path / "in.csv").write_text("image,text\n3.png,cat\n1.png,dog\n")
    sources = {"images": [album.photos], "boxes": SuppliedBoxes(tmp_path / "boxes.csv")}
    predict_table(predictor, tmp_path / "in.csv", tmp_path / "out.jsonl", **sources)
    expected = [
        predictor(album.photos / "3.png", "cat", [[5, 5, 20, 40]]),
        predictor(album.photos / "1.png", "dog", [[0, 0, 40, 30]]),
    ]
    same([row["predictions"] for row in read(tmp_path / "out.jsonl")], expected)
    with pytest.raises(UniterError, match=r"(?s)have no boxes.*line 2 \(0.png\)"):
        predict_table(predictor, album.table, **sources)


def test_formulas_stay_text_in_csv(album, predictor, tmp_path):
    texts = ["=1+1", "+cat", "-cat", "@cat", "\t=cat", "cat;=1", "cat\r=1", "café"]
    rows = [{"id": f"={n}", "image": "0.png", "text": text} for n, text in enumerate(texts)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    out = tmp_path / "out.csv"
    predict_table(predictor, tmp_path / "in.jsonl", out, features=[album.features], top=4)
    with out.open(newline="", encoding="utf-8-sig") as file:
        header, *lines = csv.reader(file)
    assert header == ["line", "id", "image", "text", "answer", "score"]
    expected = ["'=1+1", "'+cat", "'-cat", "'@cat", "'=cat", *texts[5:]]
    assert [line[3] for line in lines[::4]] == expected
    assert "'=1+1" in {line[4] for line in lines}
    assert not any(cell.startswith(tuple("=+-@\t\r")) for line in lines for cell in line)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1.png,\n,cat\n", r"line 3: the text is empty.*line 4: the image is empty"),
        ("1.png,\N{ZERO WIDTH SPACE}\n", r"no words.*line 3"),
        ("x.png,cat\n" * 12, r"lacks.*line 3 \(x.png\).*and 2 more"),
        ("cut.png,cat\nweb.jpg,cat\n", r"line 3 .*cut.png cannot be.*line 4 .*not an image"),
    ],
    ids=["empty", "no words", "missing", "damaged"],
)
def test_bad_rows_are_named_before_any_work(album, predictor, detected, tmp_path, rows, message):
    photos = shutil.copytree(album.photos, tmp_path / "photos")
    (photos / "cut.png").write_bytes((photos / "1.png").read_bytes()[:150])
    (photos / "web.jpg").write_text("<html>404</html>")
    (tmp_path / "in.csv").write_text(f"image,text\n0.png,cat\n{rows}")
    (tmp_path / "out.csv").write_text("older")
    with pytest.raises(UniterError, match=f"(?s){message}"):
        predict_table(predictor, tmp_path / "in.csv", tmp_path / "out.csv", images=[photos])
    assert not detected
    assert (tmp_path / "out.csv").read_text() == "older"


def test_the_command_refuses_plainly(album, problems, capsys):
    table = ["--table", album.table]
    for arguments, message in [
        ([], "Give --image FILE"),
        (["--image=none.jpg", "--text=cat"], "none.jpg does not exist"),
        ([*table, "--text=cat"], "--text does not go with --table"),
        ([*table, "--out", album.table], "would replace the input"),
        ([*table, "--out=out.xlsx"], ".jsonl or .csv"),
        ([*table, "--features", problems.folder / "features"], "Use the model's detector"),
        (table, "--images"),
    ]:
        assert main(["predict", *map(str, [album.model, *arguments])]) == 1
        assert message in capsys.readouterr().err


def test_the_command_answers_without_loading_the_training_engine(
    album, predictor, resnet_weights, same
):
    photo = album.photos / "2.png"
    program = "import sys; from uniter.cli.main import main; assert main() == 0; "
    program += "assert not {'deepspeed', 'uniter.train.engine', 'sklearn'} & set(sys.modules)"
    command = [sys.executable, "-c", program, "predict", album.model, "--image", photo, "--json"]
    command += ["--text=what colour", "--weights", resnet_weights, "--precision=fp32"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    answers = json.loads(result.stdout)
    assert [list(answer) for answer in answers] == [["answer", "score"]] * 4
    same([answers], [predictor(photo, "what colour")])


def test_a_code_page_a_list_of_texts_and_the_account(album, tmp_path, capsys):
    (tmp_path / "in.txt").write_text(
        'image\ttext\n0.png\t["café", "cat"]\n\n1.png\tdog\n', "cp1252"
    )
    command = [album.model, "--table", tmp_path / "in.txt", "--features", album.features]
    assert main(["predict", *map(str, command), "--encoding", "cp1252"]) == 0
    out, err = capsys.readouterr()
    rows = map(json.loads, out.splitlines())
    assert [(row["line"], row["text"]) for row in rows] == [(2, "café"), (2, "cat"), (4, "dog")]
    assert err.splitlines()[-1] == "Read 3 inputs in 2 rows: 3 predicted, 0 left out"


def test_too_many_rows_are_refused_before_the_model_is_opened(tmp_path, capsys):
    (tmp_path / "in.csv").write_text("image\n" + "1\n" * 10_000_001)
    assert main(["predict", "no-model", "--table", str(tmp_path / "in.csv")]) == 1
    assert "has over 10,000,000 rows" in capsys.readouterr().err


def test_a_dataframe_may_hold_photos_or_name_them(album, predictor, same, detected, tmp_path):
    frame = pytest.importorskip("pandas").read_csv(album.table).iloc[[7, 0, 1]]
    expected = predictor.batch(frame, features=album.features)
    held = frame.assign(image=[(album.photos / name).read_bytes() for name in frame.image])
    same(predictor.batch(held), expected)
    assert len(detected) == 2
    same([predictor(held.image[7], held.question[7])], expected[:1])
    held.iloc[:1].to_parquet(tmp_path / "a.parquet")
    predict_table(predictor, tmp_path / "a.parquet", tmp_path / "a.jsonl")
    same([row["predictions"] for row in read(tmp_path / "a.jsonl")], expected[:1])
    with pytest.raises(UniterError, match="dict is not a table"):
        predictor.batch({"image": "0.png", "text": "what"})
