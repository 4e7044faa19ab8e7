"""transformers' own SigLIP is the oracle."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer, SiglipImageProcessorPil

from uniter.cli.main import main
from uniter.data.store import FeatureStore, Manifest, Regions
from uniter.errors import UniterError
from uniter.extract import BoxRule, Runtime, build_detector, extract
from uniter.extract.detectors import rebuild_detector
from uniter.extract.detectors.describer import _whole_image_first
from uniter.extract.detectors.text_vectors import TextEmbedder, text_tower_of
from uniter.extract.loop import find_regions


@pytest.fixture
def outputs(siglip_model):
    processor = SiglipImageProcessorPil(size={"height": 48, "width": 48}, resample=2)
    return lambda image: siglip_model.get_image_features(**processor(image, return_tensors="pt"))


@pytest.fixture
def command(photos, tmp_path):
    start = f"extract {photos} --out {tmp_path}/out --device cpu --precision fp32"
    return lambda options="": main(f"{start} {options}".split())


def test_regions_are_what_the_head_makes_of_their_patches(siglip, siglip_model, outputs, picture):
    image = picture(0, (90, 50))
    (regions,) = siglip([siglip.resize(image)], BoxRule())
    expected = outputs(image)
    cells = expected.last_hidden_state.view(3, 2, 3, 2, 16).transpose(1, 2).reshape(9, 4, 16)
    np.testing.assert_allclose(regions.features[:1], expected.pooler_output, atol=1e-5)
    np.testing.assert_allclose(
        regions.features[1:], siglip_model.vision_model.head(cells), atol=1e-5
    )
    assert (regions.width, regions.height) == (90, 50)


@pytest.mark.parametrize(
    ("box", "patches"),
    [
        ([0.2, 0.4, 0.201, 0.401], [13]),
        ([1, 1, 1, 1], [35]),
        ([0.5 / 6, 0, 2 / 6, 1 / 6], [0, 1, 1]),
    ],
)
def test_a_patch_counts_as_far_as_it_is_covered(
    box, patches, siglip, siglip_model, outputs, picture
):
    (regions,) = siglip([siglip.resize(picture(0))], [np.array([box])])
    expected = siglip_model.vision_model.head(outputs(picture(0)).last_hidden_state[:, patches])
    np.testing.assert_allclose(regions.features, expected, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_features_are_close_to_fp32(device, siglip, siglip_weights, picture):
    options = {"weights": siglip_weights, "vocabulary": ["up", "down"]}
    fast = build_detector("siglip", **options, runtime=Runtime(device, "bf16"))
    images = [siglip.resize(picture(0))]
    plain, rounded = (detector(images, BoxRule())[0].features for detector in (siglip, fast))
    assert 0 < np.linalg.norm(rounded - plain) < 0.05 * np.linalg.norm(plain)


def test_soft_labels_classify_over_the_vocabulary(command, siglip_model, siglip_weights, tmp_path):
    (tmp_path / "words.txt").write_text("a Cat\n\n a dog \nthe sky")
    assert command(f"--describer {siglip_weights} --vocabulary {tmp_path}/words.txt") == 0
    store = FeatureStore(tmp_path / "out")
    assert store.manifest.detector["vocabulary"] == ["a Cat", "a dog", "the sky"]
    prompts = [f"a photo of {name}." for name in ("a cat", "a dog", "the sky")]
    tokenizer = AutoTokenizer.from_pretrained(siglip_weights)
    ids = tokenizer(prompts, padding="max_length", max_length=64, return_tensors="pt").input_ids
    classes = F.normalize(siglip_model.get_text_features(ids).pooler_output)
    cosines = F.normalize(torch.tensor(store[0].features).float()) @ classes.T
    np.testing.assert_allclose(store[0].soft_labels[:, 1:], (100 * cosines).softmax(1), atol=5e-3)
    assert not store[0].soft_labels[:, 0].any()


def test_only_uncached_soft_labels_need_the_text_tower(siglip_weights, photos, monkeypatch):
    def build():
        return build_detector("siglip", weights=siglip_weights, vocabulary=["up", "down"])

    extract(photos, photos.parent / "first", build())
    monkeypatch.delattr(TextEmbedder, "_network")
    assert extract(photos, photos.parent / "second", build()).extracted == 7
    monkeypatch.setenv("UNITER_CACHE", str(photos.parent / "empty"))
    [(_, regions)] = find_regions(build(), [photos / "0.png"], lambda path: path, BoxRule())
    assert regions.soft_labels is None


def test_a_new_store_gets_siglip_and_an_old_one_keeps_its_own(
    command, siglip, siglip_weights, detr_weights, photos, tmp_path, capsys
):
    assert command(f"--weights {siglip_weights} --out {tmp_path}/new") == 0
    assert Manifest.read(tmp_path / "new").detector == siglip.identity
    assert command(f"--detector detr --weights {detr_weights} --image-size 32 --part 0/2") == 0
    assert command() == command(f"--weights {detr_weights} --image-size 64") == 1
    assert command(f"--weights {detr_weights}") == 0
    out, err = capsys.readouterr()
    assert "only if you name them" in err
    assert "4 extracted; 3 already stored" in out


def test_detr_proposes_and_the_identity_rebuilds_both(
    siglip, siglip_weights, detr_weights, picture, fp32
):
    proposer = {"name": "detr", "weights": detr_weights, "image_size": 64}
    identity = build_detector("siglip", weights=siglip_weights, proposer=proposer).identity
    identity = json.loads(json.dumps(identity))
    with pytest.raises(UniterError, match=r"siglip weights 'sha256:.* and detr weights .* comma"):
        rebuild_detector(identity, siglip_weights, fp32)
    pair = rebuild_detector(identity, f"{siglip_weights},{detr_weights}", fp32)
    assert pair.identity == identity
    assert text_tower_of(identity) == {"name": "siglip", "weights": siglip.identity["weights"]}

    image, rule, detr = (
        picture(0, (90, 60)),
        BoxRule(5, 5),
        build_detector(**proposer, runtime=fp32),
    )
    (regions,), (proposed,) = pair([pair.resize(image)], rule), detr([detr.resize(image)], rule)
    (described,) = siglip([siglip.resize(image)], [proposed.boxes])
    assert np.array_equal(regions.boxes, proposed.boxes)
    assert np.array_equal(regions.confidences, proposed.confidences)
    assert np.array_equal(regions.features, described.features)


def test_the_whole_image_takes_the_place_of_the_last_box_allowed():
    boxes = np.array([[0, 0, 0.5, 1], [0.5, 0, 1, 1]])
    proposed = Regions(boxes, boxes, np.array([0.75, 0.5]))
    for count in (1, 2, 3):
        kept, confidences = _whole_image_first(proposed, BoxRule(1, count))
        assert kept.tolist() == [[0, 0, 1, 1], *boxes.tolist()][:count]
        assert confidences.tolist() == [1, 0.75, 0.5][:count]


@pytest.mark.detectron2
def test_an_rpn_proposes_behind_the_whole_image(command, siglip_weights, c4, oracle, tmp_path):
    proposer = f"--proposer detectron2 --config {oracle}/C4.yaml --weights {oracle}/C4.pth"
    assert command(f"{proposer} --describer {siglip_weights} --num-boxes 4") == 0
    extract(tmp_path / "photos", tmp_path / "alone", c4, BoxRule(3, 3))
    store, alone = FeatureStore(tmp_path / "out"), FeatureStore(tmp_path / "alone")
    assert store.manifest.detector["proposer"] == c4.identity
    assert store[0].boxes[0].tolist() == [0, 0, 1, 1]
    assert store[0].features.shape == (4, 16)
    np.testing.assert_allclose(store[0].boxes[1:], alone[0].boxes, atol=1e-4)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"weights": "somebody/siglip"}, "only if you name them"),
        ({"vocabulary": "words.txt"}, "bad 'vocabulary'"),
        ({"proposer": {"name": "detr", "weights": "a.pth", "image_size": 64}}, "'a.pth', which"),
        ({"proposer": "detr"}, "bad 'proposer'"),
    ],
)
def test_a_saved_identity_opens_no_file(fields, problem, fp32):
    identity = {"name": "siglip", "weights": "google/siglip", "image_size": 224} | fields
    with pytest.raises(UniterError, match=problem):
        rebuild_detector(identity, None, fp32)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("--proposer yolo", "no proposer 'yolo'"),
        ("--weights a.pth", "grid takes no --weights"),
        ("--detector detr", "either --detector, or"),
        ("--vocabulary {folder}/twice.txt", "twice.txt has 'cat' 2 times"),
        ("--vocabulary {folder}/empty.txt", "empty.txt needs 2 to 10,000 classes"),
        ("--num-boxes 36", "--proposer detr"),
    ],
)
def test_bad_options_are_explained(options, problem, command, siglip_weights, tmp_path, capsys):
    (tmp_path / "twice.txt").write_text("cat\ndog\nCat\n")
    (tmp_path / "empty.txt").touch()
    assert command(f"--describer {siglip_weights} {options.format(folder=tmp_path)}") == 1
    assert problem in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
