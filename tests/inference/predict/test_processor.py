import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from uniter import Predictor, UniterForVisualCommonsenseReasoning, UniterProcessor
from uniter.data.store import FeatureStore, Regions
from uniter.errors import UniterError
from uniter.extract import BoxRule, SuppliedBoxes, extract
from uniter.files import read_json, write_json
from uniter.inference.table import predict_table
from uniter.train.evaluate import evaluate, open_evaluation


@pytest.fixture
def changed(album, tmp_path):
    """A copy of the model with other config fields. None deletes one."""

    def changed(**fields):
        folder = shutil.copytree(album.model, tmp_path / "model", dirs_exist_ok=True)
        config = read_json(folder / "config.json") | fields
        write_json(folder / "config.json", {k: v for k, v in config.items() if v is not None})
        return folder

    return changed


def test_photos_give_the_inputs_and_answers_of_evaluation_on_the_store(album, predictor, tmp_path):
    photos, texts = [album.photos / row[0] for row in album.rows], [row[1] for row in album.rows]
    inputs = predictor.processor(images=photos, text=texts)
    saved = open_evaluation(album.model, album.examples, album.features, "train", precision="fp32")
    order = saved.task.corpus.rows.argsort()
    sequences = saved.task.sequences(order)
    assert inputs.input_ids[inputs.attention_mask.bool()].tolist() == sequences.input_ids.tolist()
    assert (inputs.input_ids == predictor.processor.tokenizer.sep_token_id).sum() == len(texts)
    for name in ("features", "boxes"):
        stored = np.stack(saved.task.corpus.store.views(name, sequences.images.ravel()))
        assert np.array_equal(inputs[f"region_{name}"], stored)

    evaluate(album.model, album.examples, album.features, "train", out=tmp_path, precision="fp32")
    predictions = predictor.batch(
        [{"image": i, "text": t} for i, t in zip(photos, texts, strict=True)]
    )
    expected = [row["answer"] for row in read_json(tmp_path / "submission.json")]
    assert [best["answer"] for best, *_ in predictions] == expected
    logits = torch.tensor(
        saved.task.sweep(saved.world.runner(saved.model), saved.task.sequences, 12)[order, 0]
    )
    assert predictor.model(**inputs).logits.argmax(1).tolist() == logits.tolist()


def test_every_form_of_an_image_alone_or_in_a_batch(album, predictor, same):
    path, store = album.photos / "1.png", FeatureStore(album.features)
    with Image.open(path) as image:
        forms = [
            path,
            str(path),
            path.read_bytes(),
            image,
            store[store.keys.to_pylist().index("1.png")],
        ]
        examples = [{"image": form, "text": "what colour"} for form in forms]
        batch = predictor.batch([*examples, {"image": album.photos / "0.png", "text": "cat"}])
    same(batch[:-1], [predictor(path, "what colour")] * len(forms))


def test_either_side_is_optional_and_one_goes_with_many(album, predictor):
    processor, photo = predictor.processor, album.photos / "0.png"
    assert set(processor(text="cat")) == {"input_ids", "attention_mask"}
    assert predictor.model.uniter(**processor(images=photo)).region_states.shape == (1, 7, 32)
    assert len(predictor.model(**processor(photo, ["cat", "red dog"]).to("cpu")).logits) == 2
    assert processor(text="cat " * 600).input_ids.shape == (1, 512)


def test_the_detector_is_rebuilt_only_when_a_photo_comes(album, resnet_weights, grid, fp32):
    processor = AutoProcessor.from_pretrained(album.model)
    assert processor(FeatureStore(album.features)[0], "cat").region_mask.sum() == 7
    with pytest.raises(UniterError, match=r"sha256:.*--weights"):
        processor.regions(album.photos / "0.png")
    named = UniterProcessor.from_pretrained(album.model, weights=resnet_weights, runtime=fp32)
    assert named.detector.identity == grid.identity


def test_a_saved_processor_keeps_what_its_user_chose(album, changed, grid, tmp_path):
    bare = changed(detector=None, box_settings=None)
    chosen = UniterProcessor.from_pretrained(bare, detector=grid, rule=BoxRule(3, 3))
    chosen.save_pretrained(tmp_path / "alone")
    again = AutoProcessor.from_pretrained(tmp_path / "alone", detector=grid)
    assert again.config.detector == grid.identity
    assert again(album.photos / "0.png", "cat").region_mask.sum() == 3


def test_a_model_without_box_settings_opens_and_says_so(album, changed, grid, caplog):
    processor = UniterProcessor.from_pretrained(changed(box_settings=None), detector=grid)
    assert len(processor.regions(album.photos / "0.png")[0].boxes) == 10
    assert "does not say how its boxes were chosen" in caplog.text


def test_supplied_boxes(album, changed, grid, tmp_path):
    (tmp_path / "boxes.csv").write_text("image,x1,y1,x2,y2\n1.png,0,0,40,30\n1.png,20,5,90,40\n")
    extract(
        album.photos, tmp_path / "store", grid, supplied := SuppliedBoxes(tmp_path / "boxes.csv")
    )
    model = changed(box_settings=[supplied.settings])
    processor, photo = UniterProcessor.from_pretrained(model, detector=grid), album.photos / "1.png"
    [regions] = processor.regions(photo, [[0, 0, 40, 30], [20, 5, 90, 40]])
    assert np.array_equal(regions.features, FeatureStore(tmp_path / "store")[0].features)
    for boxes, message in [
        (None, "supplied, not detected"),
        ([[0, 0, 0.5, 0.5]], "pixels, not fractions"),
        ([[100, 0, 120, 30]], "outside its image, which is 80x40"),
        ([0, 0, 40, 30], r"as \[\[x1"),
    ]:
        with pytest.raises(UniterError, match=message):
            processor.regions(photo, boxes)


def test_vcr_reads_a_photo_at_true_boxes_and_then_at_detected_ones(
    album, trained, grid, same, tmp_path
):
    vcr = Predictor.from_pretrained(trained("vcr")).processor
    vcr.config.update({"feature_size": 2048, "detector": grid.identity})
    vcr.config.box_settings = [{"supplied": "sha256:0"}, vars(BoxRule(3, 3))]
    processor = UniterProcessor(vcr.config, vcr.tokenizer, detector=grid)
    example = {"boxes": [[0, 0, 40, 10]], "answer_choices": ["red", "green", "blue", "white"]}
    boxes = processor(album.photos / "1.png", "what colour", **example).region_boxes
    assert boxes.shape == (4, 4, 4)
    assert boxes[0, :2].tolist() == [[0, 0, 0.5, 0.25], [0, 0, 1, 1]]

    predictor = Predictor(UniterForVisualCommonsenseReasoning(vcr.config), processor)
    (tmp_path / "boxes.csv").write_text("image,x1,y1,x2,y2\n1.png,0,0,40,10\n0.png,0,0,9,9\n")
    rows = "".join(f"{n}.png,what colour,red|green|blue|white\n" for n in (1, 0))
    (tmp_path / "in.csv").write_text(f"image,text,answer_choices\n{rows}")
    sources = {"images": [album.photos], "boxes": SuppliedBoxes(tmp_path / "boxes.csv")}
    predict_table(predictor, tmp_path / "in.csv", tmp_path / "out.jsonl", **sources)
    first = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    same([first["predictions"]], [predictor(album.photos / "1.png", "what colour", **example)])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weights": "model/weights.pkl"}, "only if you name them"),
        ({"weights": "/data/weights.pth"}, "only if you name them"),
        ({"name": "detr", "weights": "somebody/detr"}, "only if you name them"),
        ({"name": "detectron2", "config": "model/config.yaml"}, "bad 'config'"),
        ({"image_size": 10**6}, "bad 'image_size'"),
        ({"runtime": "x"}, "bad 'runtime'"),
        ({"name": "os:system"}, "uniter does not run"),
        ({"name": "bottom-up-attention"}, "give ready features"),
    ],
)
def test_a_saved_detector_opens_no_file(album, changed, grid, fields, message):
    processor = UniterProcessor.from_pretrained(changed(detector=grid.identity | fields))
    with pytest.raises(UniterError, match=message):
        processor.regions(album.photos / "0.png")


def test_another_detector_is_refused(album, changed, grid):
    model, photo = changed(detector=grid.identity | {"image_size": 96}), album.photos / "0.png"
    with pytest.raises(UniterError, match="--allow-other-detector"):
        UniterProcessor.from_pretrained(model, detector=grid).regions(photo)
    assert UniterProcessor.from_pretrained(model, detector=grid, allow_other_detector=True).regions(
        photo
    )


def test_bad_calls_are_explained(album, predictor, changed):
    photo, narrow = album.photos / "0.png", Regions(np.ones((2, 5)), np.ones((2, 4)), np.ones(2))
    for call, message in [
        (lambda: predictor(photo), "needs text"),
        (lambda: predictor(photo, " "), "no words"),
        (lambda: predictor(text="cat"), "takes 1 image"),
        (lambda: predictor(photo, "cat", question="cat"), "no use for question"),
        (lambda: predictor(narrow, "cat"), r"needs \[n, 2048\]"),
        (lambda: predictor(7, "cat"), "path, bytes, PIL image or array"),
        (lambda: predictor.processor([photo] * 2, ["a", "b", "c"]), "2 images and 3 texts"),
        (lambda: Predictor.from_pretrained(changed(task={"name": "own"})), "adds it to TASKS"),
    ]:
        with pytest.raises(UniterError, match=message):
            call()


def test_a_saved_model_has_a_card_and_no_local_path(album, tmp_path_factory):
    card = (album.model / "README.md").read_text()
    blocks = [part.partition("\n```\n")[0] for part in card.split("```json\n")[1:]]
    facts, labels = map(json.loads, blocks)
    assert facts["box_settings"] == [vars(BoxRule(7, 7))]
    assert set(labels) == {row[2] for row in album.rows}
    assert card.count("<script>") == 1
    for file in album.model.iterdir():
        assert str(tmp_path_factory.getbasetemp()).encode() not in file.read_bytes(), file.name
