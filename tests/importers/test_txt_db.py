import json
import subprocess
import sys

import lmdb
import lz4.frame
import msgpack
import numpy as np
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer, BertTokenizer

from uniter.data.corpus import Corpus
from uniter.data.example_data import ExampleData
from uniter.data.examples import open_examples
from uniter.data.tokens import TextEncoder
from uniter.errors import UniterError
from uniter.importers import import_examples
from uniter.importers.features import import_features
from uniter.importers.txt_db import FORMATS
from uniter.tasks.entailment import Nlvr2
from uniter.tasks.vcr import Vcr

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a dog ##s . ' s # [ ]".split()
TOKENIZER = BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)}, do_lower_case=False)

CAPTION = {"input_ids": [5, 6], "img_fname": "coco_val2014_000000000042.npz"}
RECORDS = {
    "txt-db": CAPTION | {"bbox": [0, 0, 1, 1], "sent": "a dog"},
    "txt-db-vqa": CAPTION | {"question_id": 1},
    "txt-db-snli-ve": CAPTION | {"pairID": "1"},
    "txt-db-nlvr2": CAPTION | {"img_fname": ["left.npz", "right.npz"], "target": None},
    "txt-db-vcr": {
        "input_ids": [5, len(WORDS) + 2],
        "img_fname": ["vcr_gt_val_a.npz", "vcr_val_a.npz"],
        "input_ids_as": [[5], [6], [6, 7], [len(WORDS) + 80, 8]],
        "input_ids_rs": [[6], [5], [1], [8]],
        "qa_target": -1,
        "qar_target": -1,
    },
    "txt-db-refcoco": {"input_ids": [6], "ann_id": 7, "image_id": 42, "bbox": [1, 2.5, 3, 4]},
}


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """The tokenizers that were asked for. Each is the small one above."""
    names, file = [], str(tmp_path / "tokenizer.json")
    TOKENIZER.backend_tokenizer.save(file)
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda repo_id, **_: names.append(repo_id) or file
    )
    return names


@pytest.fixture
def database(tmp_path):
    def database(*records, name="some_val.db", **files):
        folder = tmp_path / name
        with lmdb.open(str(folder)) as opened, opened.begin(write=True) as transaction:
            for key, record in enumerate(records):
                value = record if isinstance(record, bytes) else pack(record)
                transaction.put(str(key).encode(), value)
        for stem, content in files.items():
            (folder / f"{stem}.json").write_text(json.dumps(content))
        return folder

    return database


@pytest.fixture
def table(tmp_path, downloads):
    def table(format, *folders):
        import_examples(FORMATS[format], folders, tmp_path / "out", overwrite=True)
        return open_examples(tmp_path / "out").read().to_pydict()

    return table


def pack(record):
    return lz4.frame.compress(msgpack.packb(record))


def training_ids(folder, tokenizer, texts):
    pieces = TextEncoder(tokenizer).encode_table(
        pq.read_table(folder / "examples.parquet", columns=list(texts))
    )
    return [ids.tolist() for ids in np.split(pieces.ids, pieces.starts.ravel()[1:])]


@pytest.mark.hub
def test_the_originals_database_meets_its_features(real_data, tmp_path):
    folder = real_data / "uniter-lmdb"
    import_examples(FORMATS["txt-db-nlvr2"], folder / "txt_db/nlvr2_dev.db", tmp_path / "text")
    import_features("img-db", folder / "img_db/nlvr2_dev", tmp_path / "features")
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-cased")
    data = ExampleData(tmp_path / "text", [tmp_path / "features"], tokenizer, Nlvr2.required)
    corpus = Corpus(data, data.rows("val"), max_wordpieces=60)

    lines = (real_data / "formats/nlvr2/dev-first-500.json").read_text().splitlines()
    official = {row["identifier"]: row for row in map(json.loads, lines)}
    keys = data.store.stores[0].keys.to_pylist()
    assert len(corpus) == 8
    for example, id_ in enumerate(corpus.column("id").to_pylist()):
        ids = corpus.text(np.array([example])).input_ids.tolist()
        assert ids == tokenizer(official[id_]["sentence"]).input_ids
        assert corpus.column("label")[example].as_py() == official[id_]["label"]
        images = [keys[row] for row in corpus.images[example]]
        assert images == [f"nlvr2_{id_[:-2]}-img{side}.npz" for side in (0, 1)]


@pytest.mark.hub
def test_awkward_text_and_person_tags_keep_their_ids_under_bert(database, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-cased")
    texts = [
        "Isn't it $3.50... ##ing?!",
        "caf\u00e9 \u4e2d\u56fd \U0001f600s",
        "[person_1]",
        "x" * 200,
    ]
    choices = tokenizer(texts, add_special_tokens=False).input_ids
    assert tokenizer.unk_token_id in choices[1]
    record = {"input_ids": [28998, 112, 188], "input_ids_as": choices, "input_ids_rs": choices}
    import_examples(FORMATS["txt-db-vcr"], database(RECORDS["txt-db-vcr"] | record), tmp_path)
    assert open_examples(tmp_path).read()["text"].to_pylist() == ["[person_2] ' s"]
    Vcr.extend_tokenizer(tokenizer)
    assert training_ids(tmp_path, tokenizer, Vcr.required.texts) == [
        [28998, 112, 188],
        *choices * 2,
    ]


def test_training_reads_the_ids_that_the_database_holds(database, table, tmp_path):
    rows = [[5, 6, 7, 8], [1, 1, 6, 1, 8], [11, 11, 10], [6, 9, 10, 12, 13]]
    columns = table("txt-db", database(*(CAPTION | {"input_ids": ids} for ids in rows)))
    assert columns["text"][0] == "a dogs."
    assert training_ids(tmp_path / "out", TOKENIZER, {"text": 1}) == rows


@pytest.mark.parametrize("ids", [[7, 5], [5, 7, 7, 3], [5, 99], [-1]])
def test_ids_that_no_text_gives_are_refused(database, table, ids):
    with pytest.raises(UniterError, match=r"some_val\.db, key '0': no text tokenises to its ids"):
        table("txt-db", database(CAPTION | {"input_ids": ids}))


def test_the_tokenizer_is_the_one_that_meta_names(database, table, downloads, monkeypatch):
    for meta in [{}, {"toker": "bert-large-uncased"}, {"bert": "someone/bert"}]:
        table("txt-db", database(CAPTION, meta=meta))
    google = ["google-bert/bert-base-cased", "google-bert/bert-large-uncased"]
    assert downloads == [*google, "someone/bert"]
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda **_: "absent.json")
    with pytest.raises(UniterError, match=r"someone/bert cannot be loaded.*meta\.json"):
        table("txt-db", database(CAPTION))


def test_splits_come_from_the_names_and_ids_stay_apart(database, table):
    splits = {
        "pretrain_vg_val.db": "val",
        "itm_coco_restval.db": "train",
        "vqa_trainval.db": "train",
        "vqa_devval.db": "val",
        "vqa_vg.db": "train",
        "ve_dev.db": "val",
        "nlvr2_test1.db": "test",
        "refcoco+_testA_bert-base-cased.db": "testA",
    }
    columns = table("txt-db", *(database(CAPTION, name=name) for name in splits))
    assert columns["split"] == list(splits.values())
    assert columns["id"][:2] == ["pretrain_vg_val/0", "itm_coco_restval/0"]


def test_vqa(database, table, tmp_path):
    question = RECORDS["txt-db-vqa"]
    assert table("txt-db-vqa", database(question))["answers"] == [None]
    folder = database(
        question | {"target": {"labels": [1, 0], "scores": [1, 0.3]}, "answer_type": "other"},
        question | {"target": {"labels": [], "scores": []}},
        question | {"img_fname": "vg_000000000042.npz"},
    )
    with pytest.raises(UniterError, match=r"no ans2label\.json names them"):
        table("txt-db-vqa", folder)
    (tmp_path / "ans2label.json").write_text('{"pitcher": 1, "net": 0}')
    columns = table("txt-db-vqa", folder)
    assert columns["id"] == ["0", "1", "vg/2"]
    assert columns["answers"] == [["pitcher", "net"], [], None]
    assert columns["answer_scores"] == [[1, 0.3], [], None]
    assert columns["answer_type"] == ["other", None, None]
    (folder / "ans2label.json").write_text('{"net": 0}')
    with pytest.raises(UniterError, match="key '0': it has the label 1, and there are only 0 to 0"):
        table("txt-db-vqa", folder)


def test_nlvr2(database, table):
    records = (RECORDS["txt-db-nlvr2"] | {"target": target} for target in (0, 1, None))
    columns = table("txt-db-nlvr2", database(*records))
    assert columns["label"] == ["False", "True", None]
    assert columns["images"][0] == ["left.npz", "right.npz"]


def test_snli_ve(database, table):
    records = (CAPTION | {"target": {"labels": labels}} for labels in ([0], [1], [2], []))
    columns = table("txt-db-snli-ve", database(*records, RECORDS["txt-db-snli-ve"]))
    assert columns["label"] == ["contradiction", "entailment", "neutral", None, None]


def test_vcr(database, table):
    record = RECORDS["txt-db-vcr"]
    columns = table("txt-db-vcr", database(record | {"qa_target": 0, "qar_target": 3}, record))
    assert (columns["text"][0], columns["images"][0]) == ("a [person_2]", record["img_fname"])
    assert columns["answer_choices"][0] == ["a", "dog", "dogs", "[person_80]."]
    assert columns["rationale_choices"][0][:2] == ["dog", "a"]
    assert (columns["answer_label"], columns["rationale_label"]) == ([0, None], [3, None])
    with pytest.raises(UniterError, match="3 rationales, not 4"):
        table("txt-db-vcr", database(record | {"input_ids_rs": [[5]] * 3}, name="other.db"))


@pytest.mark.parametrize("boxes", ["coco_gt", "det_coco"])
def test_one_refcoco_table_meets_either_store(database, table, tmp_path, boxes):
    record = RECORDS["txt-db-refcoco"]
    with pytest.raises(UniterError, match=r"images\.json, which is missing"):
        table("txt-db-refcoco", database(record))
    columns = table(
        "txt-db-refcoco", database(record, images=[{"id": 42, "width": 9, "height": 8}])
    )
    assert (columns["box"], columns["width"], columns["height"]) == ([[1, 2.5, 3, 4]], [9], [8])
    for number in (41, 42):
        file = tmp_path / f"visual_grounding_{boxes}_{number:012}.npz"
        np.savez(file, features=np.ones((2, 3)), norm_bb=np.ones((2, 6)))
    import_features("npz", tmp_path, tmp_path / "features")
    data = ExampleData(tmp_path / "out", [tmp_path / "features"], TOKENIZER)
    assert Corpus(data, data.rows("val"), max_wordpieces=9).images.tolist() == [[1]]


@pytest.mark.parametrize("right", RECORDS)
def test_the_wrong_kind_names_the_right_one(database, table, right):
    folder = database(RECORDS[right])
    for wrong in FORMATS.keys() - {right}:
        with pytest.raises(UniterError, match=rf"no {wrong} record\. Use {right}\.$"):
            table(wrong, folder)


@pytest.mark.parametrize(
    "bad", [b"text", pack(CAPTION)[:-6], pack([1]), {"img_fname": "a"}, CAPTION | {"input_ids": 5}]
)
def test_a_bad_record_is_named_and_left_out(database, table, caplog, bad):
    assert len(table("txt-db", database(CAPTION, bad, CAPTION))["id"]) == 2
    assert "key '1' cannot be read" in caplog.text


def test_a_database_with_a_blank_page_and_an_absent_one(database, table, tmp_path):
    file = database(*[CAPTION] * 300) / "data.mdb"
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))
    with pytest.raises(UniterError, match=r"data\.mdb is cut off or damaged"):
        table("txt-db", file.parent)
    with pytest.raises(UniterError, match=r"has no data\.mdb"):
        table("txt-db", tmp_path)


def test_importing_needs_neither_torch_nor_transformers():
    program = """
import sys
sys.argv[0] = "uniter"
import uniter.importers.features, uniter.importers.txt_db
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
