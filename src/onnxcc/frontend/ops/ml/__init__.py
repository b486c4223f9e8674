"""The operators of ai.onnx.ml, which scikit-learn, LightGBM, XGBoost and CatBoost export."""

from onnxcc.frontend.ops.ml import features, linear, svm, trees  # noqa: F401
