"""Answer a question with a VQA model from `uniter export`, without torch or uniter.

    pip install numpy onnxruntime tokenizers
    python predict_onnx.py EXPORTED photo.npz "What is on the table?"

The file holds one photo's `features` [n, width] from the model's detector, and their `boxes`
[n, 4] as x1, y1, x2, y2 from 0 to 1. A model with text towers also needs their vectors.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime reports its use to its makers
import onnxruntime

folder, regions, question = Path(sys.argv[1]), np.load(sys.argv[2]), sys.argv[3]
ids = np.array([Tokenizer.from_file(str(folder / "tokenizer.json")).encode(question).ids], np.int64)
inputs = {
    "input_ids": ids,
    "attention_mask": np.ones_like(ids),
    "region_features": regions["features"][None].astype(np.float32),
    "region_boxes": regions["boxes"][None].astype(np.float32),
    "region_mask": np.ones((1, len(regions["boxes"])), np.int64),
}
[logits] = onnxruntime.InferenceSession(folder / "model.onnx").run(["logits"], inputs)
answers = json.loads((folder / "config.json").read_bytes())["id2label"]
print(answers[str(logits[0].argmax())])
