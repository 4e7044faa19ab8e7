import base64
import io
import json
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.mathtext import MathTextParser
from PIL import ExifTags, Image

from uniter import Predictor
from uniter.cli.main import main
from uniter.errors import UniterError
from uniter.inference.explain import explain, save_explanation
from uniter.inference.explain.picture import REFERRED
from uniter.inference.explain.view import Bar, View

HOSTILE = "</title></style><script>alert(1)</script> \"'><img src=x> {{ 7*7 }} &amp; $\\no{x$"


class Page(HTMLParser):
    """Its tags, their attributes, and the text in each kind of tag."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self._open = [], {}, []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._open.append(tag)

    def handle_endtag(self, tag):
        while self._open.pop() != tag:
            pass

    def handle_data(self, data):
        for tag in set(self._open):
            self.texts[tag] = self.texts.get(tag, "") + data


@pytest.fixture(scope="module")
def hostile(untrained, store):
    explanation = explain(untrained(), store[0], HOSTILE)
    return replace(
        explanation, answers=[{"label": HOSTILE, "score": 0.5}], readings={HOSTILE: {HOSTILE: 0.5}}
    )


def test_text_stays_text_in_the_page_and_nothing_is_fetched(hostile, tmp_path):
    save_explanation(hostile, tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    assert page.texts["h1"] == page.texts["title"] == HOSTILE
    assert page.texts["td"].count(HOSTILE) == 2 and HOSTILE in page.texts["h2"]
    links = [
        attributes[name]
        for _, attributes in page.tags
        for name in ("href", "src")
        if name in attributes
    ]
    assert links and all(link.startswith(("data:", "#")) for link in links)
    assert "url(" not in page.texts["style"] and "@import" not in page.texts["style"]
    words = [attributes["id"] for _, attributes in page.tags if attributes.get("tabindex") == "0"]
    assert len(words) == len(hostile.words)
    assert all(
        f"#{w}:{state}" in page.texts["style"] for w in words for state in ("hover", "focus")
    )


def test_dollars_stay_text_in_the_picture(hostile, tmp_path):
    with pytest.raises(ValueError):
        MathTextParser("agg").parse(HOSTILE)
    save_explanation(hostile, tmp_path / "picture.png")
    assert Image.open(tmp_path / "picture.png").format == "PNG"


def test_wide_letters_stay_within_the_margins(hostile, tmp_path):
    wide = replace(
        hostile, text="WWW " * 30, answers=[{"label": "M" * 90}], words=hostile.words[:1]
    )
    save_explanation(replace(wide, readings={}), tmp_path / "wide.png")
    assert np.asarray(Image.open(tmp_path / "wide.png"))[:, -30:].min() == 255


def test_a_word_lights_its_regions_on_the_right_photo(hostile):
    photos = [Image.new("RGB", (300, 100), "red"), Image.new("RGB", (50, 100), "blue")]
    plan = np.tile([0.25, 0.75], (len(hostile.tokens), 1))
    boxes = np.array([[0, 0, 0.5, 0.5], [0, 0.5, 1, 1]])
    view = View(
        replace(hostile, photos=photos, owners=np.arange(2), boxes=boxes, plan=plan, cost=plan)
    )
    spot, image = view.spots[0], view.scene.image
    darkness = spot.shade.getchannel("A").resize(image.size)
    centres = [(box.x + box.width / 2, box.y + box.height / 2) for box, _ in spot.outlines]
    assert [image.getpixel(centre) for centre in centres] == [(0, 0, 255), (255, 0, 0)]
    assert [share for _, share in spot.outlines] == pytest.approx([0.75, 0.25])
    darkest = darkness.getpixel((image.width / 2, image.height - 1))
    assert [darkness.getpixel(c) / darkest for c in centres] == pytest.approx([0, 2 / 3], abs=0.01)


@pytest.mark.parametrize(
    ("answers", "charts"),
    [
        ([{"value": 1234.56789}], {"Answer": [Bar("1234.57", None)]}),
        ([], {"Answer": [Bar("No label passes the model's threshold", None)]}),
        (
            [{"mask": 0, "word": "cat", "score": 0.5}, {"mask": 1, "word": "hen", "score": 0.1}],
            {"Words for mask 1": [Bar("cat", 0.5)], "Words for mask 2": [Bar("hen", 0.1)]},
        ),
        (
            [{"answer": "a", "choice": 2, "score": 0.6, "rationale": "r", "rationale_score": 0.3}],
            {"Answer": [Bar("a", 0.6)], "Rationale for the best answer": [Bar("r", 0.3)]},
        ),
    ],
)
def test_each_kind_of_answer_is_charted(hostile, answers, charts):
    assert View(replace(hostile, answers=answers, readings={})).charts == charts


@pytest.mark.parametrize("size", [(4000, 1), (1, 4000)])
def test_a_sliver_of_a_photo_is_drawn(hostile, size, tmp_path):
    sliver = replace(hostile, photos=[Image.new("RGB", size)], words=hostile.words[:2])
    save_explanation(sliver, tmp_path / "sliver.png")
    save_explanation(sliver, tmp_path / "sliver.html")
    assert Image.open(tmp_path / "sliver.png").height < 3000


def test_a_photo_is_shown_upright_and_without_its_metadata(untrained, grid, tmp_path):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "private"})
    Image.new("RGB", (80, 40)).save(tmp_path / "photo.jpg", exif=exif, comment="private")
    predictor = untrained(grid.feature_size, detector=grid)
    explanation = explain(predictor, tmp_path / "photo.jpg", "cat", boxes=[[0, 40, 20, 80]])
    assert explanation.boxes.tolist() == [[0, 0.5, 0.5, 1]]
    save_explanation(explanation, tmp_path / "page.html")
    [link] = [
        attributes["href"]
        for _, attributes in Page(tmp_path / "page.html").tags
        if attributes.get("id") == "photo"
    ]
    embedded = base64.b64decode(link.partition(",")[2])
    assert Image.open(io.BytesIO(embedded)).size == (600, 1200) and b"private" not in embedded


def test_the_command_draws_the_referred_box(saved, problems, store, tmp_path):
    Image.new("RGB", (250, 100), "grey").save(photo := tmp_path / "photo.png")
    command = ["explain", saved("referring"), "--features", problems.folder / "features"]
    command += ["--image", "0.jpg", "--photo", photo, "--text", "cat"]
    command += [f"--out={tmp_path}/out.{suffix}" for suffix in ("png", "HTML", "json")]
    assert main(list(map(str, command))) == 0

    numbers = json.loads((tmp_path / "out.json").read_text())
    assert (
        numbers == explain(Predictor.from_pretrained(saved("referring")), store[0], "cat").to_dict()
    )
    tags = Page(tmp_path / "out.HTML").tags
    [box] = [attributes for _, attributes in tags if attributes.get("class") == "referred"]
    assert float(box["x"]) / 1200 == pytest.approx(numbers["answers"][0]["box"][0] / 500, abs=1e-3)
    pixels = np.asarray(Image.open(tmp_path / "out.png").convert("RGB"))
    assert (pixels == list(bytes.fromhex(REFERRED[1:]))).all(2).sum() > 1000


def test_another_photo_than_that_of_the_features_is_refused(untrained, store):
    with pytest.raises(UniterError, match="features are of one that is 500x200"):
        explain(untrained(), store[0], "cat", photos=[Image.new("RGB", (200, 500))])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--image photo.png --out photo.png", "would replace the photo"),
        ("--image photo.png --out page.pdf", "ends in .png, .html, .json"),
        ("--image gone.png --out a.png", "gone.png does not exist"),
        ("--image photo.png --photo photo.png --out a.png", "--photo needs --features"),
        ("--out a.png", "Give --image"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(
    options, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.png").write_text("mine")
    assert main(["explain", str(tmp_path / "model"), "--text", "cat", *options.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
