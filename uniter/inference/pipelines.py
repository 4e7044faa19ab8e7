"""`transformers.pipeline` for our models. transformers 5 has none for questions about images."""

from typing import Any

from transformers import Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from uniter.errors import UniterError
from uniter.inference.predictor import TOP, Predictor
from uniter.inference.processor import UniterProcessor
from uniter.model.loading import HUB_OPTIONS
from uniter.ops.precision import DTYPES

VQA, ANY_TASK = "visual-question-answering", "uniter"


class _Loader:
    """Stands in for a model class. Only it is told the revision, so it loads the processor too."""

    @staticmethod
    def from_pretrained(source: str, **options: Any) -> Any:
        hub = {key: options[key] for key in HUB_OPTIONS if key in options}
        precision: Any = {dtype: name for name, dtype in DTYPES.items()}.get(options.get("dtype"))
        predictor = Predictor.from_pretrained(source, precision=precision, **hub)
        vars(predictor.model)["processor"] = predictor.processor
        return predictor.model


class UniterPipeline(Pipeline):
    """Takes the arguments of `Predictor`, with `question` for `text` and `top_k` for `top`.

    An example may also be a dict of them, and several examples a list of dicts.
    """

    _load_processor = _load_tokenizer = _load_feature_extractor = False
    _load_image_processor = _load_video_processor = False

    def __init__(self, model: Any, processor: Any = None, **options: Any) -> None:
        processor = processor or getattr(model, "processor", None)
        processor = processor or UniterProcessor.from_pretrained(model.name_or_path)
        super().__init__(model, processor=processor, **options)
        self.predictor = Predictor(model, processor)
        if self.task == VQA and self.predictor.task != "vqa":
            raise UniterError(f'This is no VQA model. Use pipeline("{ANY_TASK}") for it.')

    def __call__(  # type: ignore[override]
        self, image: Any = None, question: str | None = None, top_k: int | None = None, **more: Any
    ) -> Any:
        options = {"top_k": top_k} if top_k is not None else {}
        if isinstance(image, list) and all(isinstance(each, dict) for each in image):
            return self.predictor.batch(list(map(self.preprocess, image)), self._top(**options))
        example = image if isinstance(image, dict) else {"image": image, "question": question}
        return self.run_single(example | more, {}, self._forward_params | options, {})

    def _sanitize_parameters(self, top_k: int = TOP, **_: Any) -> tuple[dict, dict, dict]:
        return {}, {"top_k": top_k}, {}

    def _top(self, **options: int) -> int:
        return (self._forward_params | options)["top_k"]

    def preprocess(self, example: dict[str, Any], **_: Any) -> dict[str, Any]:  # type: ignore[override]
        given = {key: value for key, value in example.items() if value is not None}
        return {"text" if key == "question" else key: value for key, value in given.items()}

    def _forward(self, example: dict[str, Any], top_k: int) -> Any:  # type: ignore[override]
        return self.predictor(**example, top=top_k)

    def postprocess(self, prediction: Any, **_: Any) -> Any:  # type: ignore[override]
        return prediction


for _name in (VQA, ANY_TASK):
    if _name not in PIPELINE_REGISTRY.get_supported_tasks():
        PIPELINE_REGISTRY.register_pipeline(_name, UniterPipeline, _Loader, type="multimodal")
