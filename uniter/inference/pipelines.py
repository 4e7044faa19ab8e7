"""The transformers pipeline "uniter", which serves a model of any task.

transformers 5 has dropped "visual-question-answering", and refuses that name even if registered.
Registering the Auto classes imports this module, so it imports the predictor only on demand.
"""

from typing import Any

from transformers import Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from uniter.inference.processor import UniterProcessor
from uniter.model.loading import pop_hub_options
from uniter.ops.devices import DTYPES


class _Loader:
    """A stand-in for a model class. Only it is told the revision, so it loads the processor too."""

    @staticmethod
    def from_pretrained(source: str, dtype: Any = None, **options: Any) -> Any:
        from uniter.inference.predictor import Predictor

        precision: Any = {value: name for name, value in DTYPES.items()}.get(dtype)
        predictor = Predictor.from_pretrained(source, None, precision, **pop_hub_options(options))
        vars(predictor.model)["processor"] = predictor.processor
        return predictor.model


class UniterPipeline(Pipeline):
    """A pipeline that takes the arguments of `Predictor`, or of transformers' former VQA pipeline.

    An example may also be a dict of them, and several examples a list of dicts.
    """

    _load_processor = _load_tokenizer = _load_feature_extractor = False  # type: ignore[assignment]
    _load_image_processor = _load_video_processor = False  # type: ignore[assignment]

    def __init__(self, model: Any, processor: Any = None, **options: Any) -> None:
        from uniter.inference.predictor import Predictor

        processor = processor or getattr(model, "processor", None)
        processor = processor or UniterProcessor.from_pretrained(model.name_or_path)
        super().__init__(model, processor=processor, **options)
        self.predictor = Predictor(model, processor)

    def __call__(  # type: ignore[override]
        self, image: Any = None, text: str | None = None, top_k: int | None = None, **more: Any
    ) -> Any:
        options = self._forward_params if top_k is None else {"top": top_k}
        if isinstance(image, list) and all(isinstance(item, dict) for item in image):
            return self.predictor.batch(list(map(self.preprocess, image)), **options)
        example = image if isinstance(image, dict) else {"image": image, "text": text}
        return self.run_single(example | more, {}, options, {})

    def _sanitize_parameters(self, top_k: int | None = None, **_: Any) -> tuple[dict, dict, dict]:
        return {}, {} if top_k is None else {"top": top_k}, {}

    def preprocess(self, input_: Any, **_: Any) -> dict[str, Any]:
        items = ((key, value) for key, value in input_.items() if value is not None)
        return {"text" if key == "question" else key: value for key, value in items}

    def _forward(self, input_tensors: Any, **options: Any) -> Any:
        return self.predictor(**input_tensors, **options)

    def postprocess(self, model_outputs: Any, **_: Any) -> Any:
        return model_outputs


PIPELINE_REGISTRY.register_pipeline("uniter", UniterPipeline, _Loader, type="multimodal")
