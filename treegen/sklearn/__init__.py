"""scikit-learn estimators that train treegen models."""

try:
    from treegen.sklearn.estimators import TreeClassifier, TreeRegressor
except ModuleNotFoundError as error:
    raise ImportError("This needs scikit-learn: install treegen with its [sklearn] extra.") from error

__all__ = ["TreeClassifier", "TreeRegressor"]
