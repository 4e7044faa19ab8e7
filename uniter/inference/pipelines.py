"""`transformers.pipeline("uniter")`, for a model of any task.

transformers 5 has dropped "visual-question-answering", and refuses that name even if registered.
"""

from typing import Any

from transformers import Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from uniter.inference.predictor import TOP, Predictor
from uniter.inference.processor import UniterProcessor
from uniter.model.loading import HUB_OPTIONS
from uniter.ops.devices import DTYPES


class _Loader:
    """Stands in for a model class. Only it is told the revision, so it loads the processor too."""

    @staticmethod
    def from_pretrained(source: str, dtype: Any = None, **options: Any) -> Any:
        hub = {key: options[key] for key in HUB_OPTIONS if key in options}
        precision: Any = {each: name for name, each in DTYPES.items()}.get(dtype)
        predictor = Predictor.from_pretrained(source, precision=precision, **hub)
        vars(predictor.model)["processor"] = predictor.processor
        return predictor.model


class UniterPipeline(Pipeline):
    """Takes the arguments of `Predictor`, or those of transformers' former VQA pipeline.

    An example may also be a dict of them, and several examples a list of dicts.
    """

    _load_processor = _load_tokenizer = _load_feature_extractor = False  # type: ignore[assignment]
    _load_image_processor = _load_video_processor = False  # type: ignore[assignment]

    def __init__(self, model: Any, processor: Any = None, **options: Any) -> None:
        processor = processor or getattr(model, "processor", None)
        processor = processor or UniterProcessor.from_pretrained(model.name_or_path)
        super().__init__(model, processor=processor, **options)
        self.predictor = Predictor(model, processor)

    def __call__(  # type: ignore[override]
        self, image: Any = None, text: str | None = None, top_k: int | None = None, **more: Any
    ) -> Any:
        options = self._forward_params if top_k is None else {"top_k": top_k}
        if isinstance(image, list) and all(isinstance(each, dict) for each in image):
            return self.predictor.batch(list(map(self.preprocess, image)), options["top_k"])
        example = image if isinstance(image, dict) else {"image": image, "text": text}
        return self.run_single(example | more, {}, options, {})

    def _sanitize_parameters(self, top_k: int = TOP, **_: Any) -> tuple[dict, dict, dict]:
        return {}, {"top_k": top_k}, {}

    def preprocess(self, input_: Any, **_: Any) -> dict[str, Any]:
        given = {key: value for key, value in input_.items() if value is not None}
        return {"text" if key == "question" else key: value for key, value in given.items()}

    def _forward(self, input_tensors: Any, **options: Any) -> Any:
        return self.predictor(**input_tensors, top=options["top_k"])

    def postprocess(self, model_outputs: Any, **_: Any) -> Any:
        return model_outputs


PIPELINE_REGISTRY.register_pipeline("uniter", UniterPipeline, _Loader, type="multimodal")
