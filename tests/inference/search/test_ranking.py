import pytest
import torch

from tests.inference.search.photos import names
from tests.tasks.problems import COLOURS, KINDS
from uniter import Predictor, UniterConfig, UniterForImageTextRetrieval, UniterForPreTraining
from uniter.data.store import FeatureStore
from uniter.errors import UniterError
from uniter.inference.search import CaptionSearch, PhotoSearch

CAPTIONS = [f"{colour} {a} {b}" for colour in COLOURS for a in KINDS for b in KINDS if a < b]


@pytest.fixture
def captions(tmp_path):
    (tmp_path / "captions.txt").write_text("\n".join(CAPTIONS))
    return tmp_path / "captions.txt"


@torch.no_grad()
def pair_score(model, processor, image, text):
    return model(**processor(image, text)).logits[0, 0].item()


def assert_ranks_by(ranking, key, scores):
    assert [hit[key] for hit in ranking.hits] == sorted(scores, key=scores.get, reverse=True)
    assert {hit[key]: hit["score"] for hit in ranking.hits} == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("shortlist", [0, 1])
def test_a_full_shortlist_gives_the_models_scores(predictor, photos, captions, shortlist):
    def score(image, text):
        return pair_score(predictor.model, predictor.processor, image, text)

    ranking = PhotoSearch(predictor, photos)("red cat", 1000, shortlist)
    scores = {str(p.relative_to(photos)): score(p, "red cat") for p in photos.rglob("*.bmp")}
    assert_ranks_by(ranking, "image", scores)
    assert (ranking.searched, ranking.shortlist) == (12, None)

    photo = photos / "red" / "cow hen.bmp"
    ranking = CaptionSearch(predictor, captions)(photo, 1000, shortlist)
    assert_ranks_by(ranking, "caption", {text: score(photo, text) for text in CAPTIONS})


def test_the_shortlist_is_the_nearest_by_embedding(predictor, problems, monkeypatch):
    monkeypatch.setattr("uniter.inference.search_index.ROWS_PER_PIECE", 50)
    store, model = FeatureStore(problems.folder / "features"), predictor.model
    regions = [store[row] for row in range(len(store))]
    with torch.no_grad():
        texts, images = model.get_embeddings(**predictor.processor(regions, "blue pig"))
    scores = {
        f"{row}.jpg": pair_score(model, predictor.processor, regions[row], "blue pig")
        for row in (images @ texts[0]).topk(8).indices.tolist()
    }
    ranking = PhotoSearch(predictor, store.folder)("blue pig", top=8)
    assert_ranks_by(ranking, "image", scores)
    assert (ranking.searched, ranking.shortlist) == (240, 8)


def test_a_finetuned_model_finds_the_right_items(predictor, photos, captions):
    texts = {photo: f"{photo.parent.name} {photo.stem}" for photo in sorted(photos.rglob("*.bmp"))}
    captions.write_text("\n".join(texts.values()))
    by_text, by_photo = PhotoSearch(predictor, photos), CaptionSearch(predictor, captions)
    for photo, text in texts.items():
        assert names(by_text(text, 1, 3)) == [str(photo.relative_to(photos))]
        assert by_photo(photo, 1, 3).hits[0]["caption"] == text


@pytest.mark.parametrize("kind", [UniterForImageTextRetrieval, UniterForPreTraining])
def test_other_models_score_all_pairs_and_say_so(predictor, photos, tmp_path, caplog, kind):
    task = None if kind is UniterForPreTraining else {"name": "retrieval"}
    kind(UniterConfig.from_dict(predictor.model.config.to_dict() | {"task": task})).save_pretrained(
        tmp_path / "plain"
    )
    processor = predictor.processor
    processor.tokenizer.save_pretrained(tmp_path / "plain")
    search = PhotoSearch(tmp_path / "plain", photos, device="cpu", detector=processor.detector)
    assert "scores all photos" in caplog.text
    assert "task.contrastive=true" in caplog.text
    ranking = search("red", top=1, shortlist=2)
    zero_shot = UniterForImageTextRetrieval.from_pretrained(tmp_path / "plain")
    best = max(pair_score(zero_shot, processor, p, "red") for p in photos.rglob("*.bmp"))
    assert (ranking.hits[0]["score"], ranking.shortlist) == (pytest.approx(best, abs=1e-5), None)


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.txt", "\ufeffred cat, dog\r\n\r\n  blue pig \r\n", [1, 3]),
        ("a.txt", 'image,caption\n1.jpg,"red cat, dog"\n2.jpg,blue pig\n', [2, 3]),
        ("a.CSV", "My photos\nFile;Text\n1.jpg;red cat, dog\n2.jpg;blue pig\n", [3, 4]),
        ("a.jsonl", '{"caption": "red cat, dog"}\n{"caption": "blue pig"}\n', [1, 2]),
    ],
    ids=["lines", "table-as-txt", "csv", "jsonl"],
)
def test_captions_read_alike(predictor, photos, tmp_path, name, content, lines):
    (tmp_path / name).write_text(content)
    hits = CaptionSearch(predictor, tmp_path / name)(photos / "red" / "cat dog.bmp").hits
    assert {hit["line"]: hit["caption"] for hit in hits} == dict(
        zip(lines, ["red cat, dog", "blue pig"], strict=True)
    )


def test_a_sentence_is_not_taken_for_a_header(predictor, photos, tmp_path):
    lines = ["red cat", "Title, text, and a dog", "caption", "blue pig"]
    (path := tmp_path / "a.txt").write_text("\n".join(lines))
    hits = CaptionSearch(predictor, path)(photos / "red" / "cat dog.bmp").hits
    assert {hit["line"]: hit["caption"] for hit in hits} == dict(enumerate(lines, 1))


def test_bad_captions_are_named(predictor, photos, tmp_path):
    path, photo = tmp_path / "a.jsonl", photos / "red" / "cat dog.bmp"
    path.write_text('{"said": "red"}\n{"said": ""}\n')
    search = CaptionSearch(predictor, path, columns={"caption": "said"})
    assert search(photo).left_out == [f"{path}, line 2: the caption is empty."]
    path.write_text('{"said": "red"}\n{"said": ["a", "b"]}\n')
    assert {(hit["caption"], hit["line"]) for hit in search(photo).hits} == {
        ("red", 1),
        ("a", 2),
        ("b", 2),
    }
    path.write_text('{"said": "red"}\n{"said": {"a": "b"}}\n')
    with pytest.raises(UniterError, match="line 2: the caption is not a single text"):
        search(photo)


def test_models_that_cannot_search_are_refused(model, problems):
    store = problems.folder / "features"
    predictor = Predictor.from_pretrained(model, "cpu")
    predictor.processor.config.detector = {"name": "grid"}
    with pytest.raises(UniterError, match="Use the model's detector"):
        PhotoSearch(predictor, store)("red")
    predictor.model.config.task = {"name": "vqa"}
    with pytest.raises(UniterError, match="finetuned for vqa"):
        PhotoSearch(predictor, store)
