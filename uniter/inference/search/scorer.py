"""What a search asks of a model: embeddings of one side, and scores of pairs."""

import json
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash

from uniter.errors import UniterError
from uniter.inference.predictor import Predictor
from uniter.tasks.registry import find_task

CPU_BATCH_SIZE, GPU_BATCH_SIZE = 64, 512


class Scorer:
    """`sides` are the processor's `images` and `text`."""

    def __init__(self, predictor: Predictor) -> None:
        self.model: Any = predictor.model
        self.processor = predictor.processor
        if not find_task(predictor.task).ranks_pairs:
            raise UniterError(
                f"This model was finetuned for {predictor.task}, and cannot search. "
                "Give a retrieval model or a pretrained one."
            )
        if names := self.model.config.vector_names:
            raise UniterError(
                f"This model needs the ready vector {names[0]!r}, which a search does not have. "
                "Give one that reads only text and regions."
            )
        self.can_embed = self.model.is_contrastive
        self.batch_size = CPU_BATCH_SIZE if self.model.device.type == "cpu" else GPU_BATCH_SIZE

    @cached_property
    def fingerprint(self) -> str:
        """Of all that decides an embedding, wherever the model lies."""
        fields = self.model.config.to_dict()
        fields |= dict.fromkeys(["_name_or_path", "transformers_version"])
        digest = xxhash.xxh3_64(json.dumps(fields, sort_keys=True).encode())
        assert self.processor.tokenizer
        digest.update(self.processor.tokenizer.backend_tokenizer.to_str().encode())
        for tensor in self.model.state_dict().values():
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()

    @torch.inference_mode()
    def embeddings(self, **sides: Any) -> np.ndarray:
        """[n, itc.WIDTH], of one side."""
        texts, images = self.model.get_embeddings(**self._inputs(sides))
        return _finite(texts if "text" in sides else images)

    @torch.inference_mode()
    def scores(self, **sides: Any) -> np.ndarray:
        """[pairs]: the logits by which `uniter evaluate` ranks them."""
        return _finite(self.model.match_logits(**self._inputs(sides)))

    def _inputs(self, sides: dict[str, Any]) -> Any:
        return self.processor(**sides).to(self.model.device)


def _finite(values: torch.Tensor) -> np.ndarray:
    if not values.isfinite().all():
        raise UniterError("The model gives NaN or infinity. Use --precision fp32, or retrain it.")
    return values.float().cpu().numpy()
