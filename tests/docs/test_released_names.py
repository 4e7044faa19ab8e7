"""The Python names that version 0.1.0's manual and finetune/*.py show, which programs rely on."""

import pkgutil

import pytest

NAMES = {
    "uniter": """
        CaptionSearch PhotoSearch Predictor UniterConfig UniterForClassification
        UniterForImageTextRetrieval UniterForNlvr2 UniterForPreTraining
        UniterForReferringExpressions UniterForVisualCommonsenseReasoning UniterForVisualEntailment
        UniterForVisualQuestionAnswering UniterModel UniterProcessor
        PhotoSearch.refresh Predictor.batch Predictor.from_pretrained Predictor.push_to_hub
        Predictor.save_pretrained UniterConfig.from_preset
        UniterForImageTextRetrieval.get_embeddings UniterProcessor.from_pretrained
        UniterProcessor.push_to_hub UniterProcessor.regions
    """,
    "uniter.cli.main": "main",
    "uniter.data.example_data": "ExampleData",
    "uniter.data.examples": "open_examples write_examples",
    "uniter.data.store": "FeatureStore Regions",
    "uniter.errors": "Stopped",
    "uniter.extract": "BoxRule Detector SuppliedBoxes build_detector decode_image extract",
    "uniter.extract.detectors": "DETECTORS",
    "uniter.extract.detectors.base": "Detections.at mean_pool",
    "uniter.files": "atomic",
    "uniter.fusion": "FUSIONS DecisionFusion FeatureFusion Padded build_fusion",
    "uniter.fusion.interactions": "decompose leakage recombine",
    "uniter.fusion.registry": "FUSIONS",
    "uniter.importers": "Format Selection import_examples table_format",
    "uniter.importers.features": "import_features",
    "uniter.importers.registry": "FORMATS",
    "uniter.inference.explain": "explain save_explanation",
    "uniter.inference.report": "report",
    "uniter.inference.table": "predict_table",
    "uniter.metrics": "vqa_accuracy",
    "uniter.tasks.classification": "Regression",
    "uniter.tasks.finetuning.model": "UniterForTask",
    "uniter.tasks.finetuning.predictions": "Prediction",
    "uniter.tasks.finetuning.task": "DownstreamTask",
    "uniter.tasks.registry": "TASKS",
    "uniter.tasks.vqa": "Vqa",
    "uniter.train.checks.report": "check",
    "uniter.train.config": "FinetuneConfig PretrainConfig",
    "uniter.train.config_file": "load_config",
    "uniter.train.evaluate": "evaluate",
    "uniter.train.finetune": "finetune",
    "uniter.train.pretrain": "pretrain",
}
MODULES = [
    "uniter.cli.import_",
    "uniter.extract.detectors.dino",
    "uniter.fusion.plots",
    "uniter.importers.captions",
    "uniter.importers.karpathy",
]


@pytest.mark.parametrize("module", NAMES)
def test_names_still_import(module):
    for name in NAMES[module].split():
        pkgutil.resolve_name(f"{module}:{name}")


@pytest.mark.parametrize("module", MODULES)
def test_modules_still_import(module):
    pkgutil.resolve_name(f"{module}:")
