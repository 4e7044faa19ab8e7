"""Region features that were extracted elsewhere, turned into a feature store."""

from uniter.importers.features.pipeline import FEATURE_FORMATS, FeatureSummary, import_features

__all__ = ["FEATURE_FORMATS", "FeatureSummary", "import_features"]
