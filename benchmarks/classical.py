"""Train models with scikit-learn, LightGBM and XGBoost, and run them beside onnxruntime.

    pip install skl2onnx onnxmltools lightgbm xgboost-cpu
    python benchmarks/classical.py

Each has its library's default settings, and is trained on 2,000 synthetic samples of 20 features in
4 classes. Speed is onnxruntime's processor time over onnxcc's, on one thread, best of 15 rounds.
"""

import sys
import time
import timeit

import lightgbm
import numpy as np
import onnxmltools
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import datasets, ensemble, linear_model, svm, tree

import onnxcc
from onnxcc.base.labels import without_maps
from onnxcc.extras import import_onnxruntime, onnxruntime_options

TOLERANCE = 1e-4


def models(x, y):
    ports = [("X", FloatTensorType([None, x.shape[1]]))]
    for model in (
        tree.DecisionTreeClassifier(random_state=0),
        ensemble.RandomForestClassifier(random_state=0),
        linear_model.LogisticRegression(),
        svm.SVC(),
    ):
        yield type(model).__name__, skl2onnx.to_onnx(model.fit(x, y), x[:1])
    boosted = lightgbm.LGBMClassifier(verbose=-1, n_jobs=1).fit(x, y)
    yield "LGBMClassifier", onnxmltools.convert_lightgbm(boosted, initial_types=ports)
    boosted = xgboost.XGBClassifier(n_jobs=1).fit(x, y)
    yield "XGBClassifier", onnxmltools.convert_xgboost(boosted, initial_types=ports)


def speed(sessions, rows):
    calls = [lambda session=session: session.run(None, {"X": rows}) for session in sessions]
    number = 200 // len(rows) + 1
    rounds = [
        [timeit.timeit(call, timer=time.thread_time, number=number) for call in calls]
        for _ in range(15)
    ]
    ours, theirs = np.min(rounds, axis=0)
    return f"{theirs / ours:.1f}x"


def main():
    x, y = datasets.make_classification(3000, 20, n_informative=10, n_classes=4, random_state=0)
    x, agreed = x.astype(np.float32), True
    print("| Model | Labels that differ | Largest difference | One sample | 1,000 samples |")
    print("|---|---|---|---|---|")
    for name, model in models(x[:2000], y[:2000]):
        data, rows = model.SerializeToString(), x[2000:]
        sessions = [
            engine.InferenceSession(data, onnxruntime_options(1))
            for engine in (onnxcc, import_onnxruntime())
        ]
        labels, scores = zip(*(map(without_maps, s.run(None, {"X": rows})) for s in sessions))
        wrong, difference = np.sum(labels[0] != labels[1]), np.abs(scores[0] - scores[1]).max()
        agreed &= not wrong and difference <= TOLERANCE
        speeds = " | ".join(speed(sessions, each) for each in (rows[:1], rows))
        print(f"| {name} | {wrong} | {difference:.0e} | {speeds} |", flush=True)
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
