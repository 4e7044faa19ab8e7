"""Lists the annotation formats by name. `uniter import --help` describes each."""

from uniter.importers import (
    caption_sets,
    captions,
    classification,
    entailment,
    karpathy,
    referring,
    txt_db,
    vcr,
    vqa,
)

FORMATS = {
    "captions": captions.FORMAT,
    "vqa": vqa.FORMAT,
    "nlvr2": entailment.NLVR2,
    "pairs": entailment.NLVR2,
    "snli-ve": entailment.SNLI_VE,
    "entailment": entailment.SNLI_VE,
    "vcr": vcr.FORMAT,
    "choices": vcr.FORMAT,
    "referring": referring.FORMAT,
    **classification.FORMATS,
    **classification.VECTOR_FORMATS,
    "coco": caption_sets.COCO,
    "flickr": caption_sets.FLICKR,
    "karpathy": karpathy.FORMAT,
    "visual-genome": caption_sets.VISUAL_GENOME,
    "img2dataset": caption_sets.IMG2DATASET,
    "vqa-v2": vqa.OFFICIAL,
    "refcoco": referring.REFCOCO,
    "mm-imdb": classification.MM_IMDB,
    **txt_db.FORMATS,
}
