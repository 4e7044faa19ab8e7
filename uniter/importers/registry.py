"""The annotation formats by name."""

from uniter.importers import captions, classification, coco, flickr, snli_ve, vqa

FORMATS = {
    "captions": captions.FORMAT,
    "coco": coco.FORMAT,
    "flickr": flickr.FORMAT,
    "vqa": vqa.FORMAT,
    "snli-ve": snli_ve.FORMAT,
    "entailment": snli_ve.FORMAT,
    "classification": classification.SINGLE_LABEL,
    "multilabel": classification.MULTI_LABEL,
    "regression": classification.REGRESSION,
}
