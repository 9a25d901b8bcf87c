"""Models of scikit-learn, XGBoost and LightGBM, against ONNX Runtime and the libraries' own predictions."""

import lightgbm
import numpy as np
import onnxmltools
import pytest
import skl2onnx
import tilefuse
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import (
    calibration,
    cluster,
    compose,
    datasets,
    decomposition,
    ensemble,
    feature_selection,
    gaussian_process,
    impute,
    linear_model,
    mixture,
    multiclass,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from tests.command.operators import assert_close
from tests.real.peer import open_peer

pytestmark = pytest.mark.filterwarnings("ignore")

TOLERANCE = 1e-4
TRAINING = slice(0, 160)
TESTING = slice(160, None)


def data(classes=3, dtype="float32", missing=0.0):
    x, y = datasets.make_classification(
        211, 6, n_informative=4, n_redundant=0, n_classes=classes, random_state=0
    )
    x[np.random.default_rng(0).random(x.shape) < missing] = np.nan
    return x.astype(dtype), 2 * y + 3


def trained(estimator, x, y):
    estimator = clone(estimator)
    estimator.set_params(**{name: 0 for name in estimator.get_params() if name.endswith("random_state")})
    return estimator.fit(x[TRAINING], y[TRAINING])


def from_sklearn(estimator, x, **options):
    opsets = {"": 18, "ai.onnx.ml": 3}
    return skl2onnx.to_onnx(estimator, x[:1], options={id(estimator): options}, target_opset=opsets)


def results(model, x):
    """They must be ONNX Runtime's too."""
    content, inputs = model.SerializeToString(), {model.graph.input[0].name: x[TESTING]}
    outputs = tilefuse.InferenceSession(content).run(None, inputs)
    assert_close(outputs, open_peer(content).run(None, inputs), TOLERANCE)
    return outputs


def assert_predicts(actual, expected):
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, rtol=TOLERANCE, atol=TOLERANCE)


def assert_classifies(model, estimator, x):
    labels, scores = results(model, x)
    np.testing.assert_array_equal(labels.ravel(), estimator.predict(x[TESTING]))
    if hasattr(estimator, "predict_proba"):
        assert_predicts(scores, estimator.predict_proba(x[TESTING]))


def name_of(estimator):
    return type(estimator[-1] if hasattr(estimator, "steps") else estimator).__name__


LOGISTIC, FOREST = linear_model.LogisticRegression(), ensemble.RandomForestClassifier(9)
CLASSIFIERS = [
    tree.DecisionTreeClassifier(),
    FOREST,
    ensemble.GradientBoostingClassifier(n_estimators=9),
    ensemble.AdaBoostClassifier(n_estimators=4),
    ensemble.BaggingClassifier(n_estimators=3),
    ensemble.VotingClassifier([("a", LOGISTIC), ("b", FOREST)], voting="soft", flatten_transform=False),
    ensemble.StackingClassifier([("a", LOGISTIC), ("b", naive_bayes.GaussianNB())], cv=2),
    make_pipeline(preprocessing.StandardScaler(), decomposition.PCA(4), LOGISTIC),
    linear_model.SGDClassifier(loss="log_loss"),
    linear_model.RidgeClassifier(),
    svm.LinearSVC(),
    svm.SVC(kernel="poly"),
    svm.SVC(probability=True),
    neighbors.KNeighborsClassifier(),
    naive_bayes.GaussianNB(),
    naive_bayes.BernoulliNB(),
    neural_network.MLPClassifier(8, max_iter=20),
    multiclass.OneVsRestClassifier(LOGISTIC),
    calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2),
]


@pytest.mark.parametrize("estimator", CLASSIFIERS, ids=name_of)
@pytest.mark.parametrize("classes", [2, 3])
def test_classifier(estimator, classes):
    x, y = data(classes)
    estimator = trained(estimator, x, y)
    has_maps = not isinstance(estimator, svm.LinearSVC)
    assert_classifies(from_sklearn(estimator, x, **{"zipmap": False} if has_maps else {}), estimator, x)


@pytest.mark.parametrize(
    ("estimator", "dtype", "options"),
    [
        (ensemble.ExtraTreesRegressor(9), "float32", {}),
        (ensemble.GradientBoostingRegressor(n_estimators=9), "float32", {}),
        (ensemble.AdaBoostRegressor(n_estimators=4), "float32", {}),
        (linear_model.Ridge(), "float32", {}),
        (linear_model.Ridge(), "float64", {}),
        (svm.SVR(), "float32", {}),
        (neighbors.KNeighborsRegressor(), "float32", {}),
        (neighbors.KNeighborsRegressor(), "float32", {"optim": "cdist"}),
        (gaussian_process.GaussianProcessRegressor(alpha=0.1, optimizer=None), "float64", {}),
        (gaussian_process.GaussianProcessRegressor(alpha=0.1, optimizer=None), "float64", {"optim": "cdist"}),
        (ensemble.IsolationForest(n_estimators=3), "float32", {}),
        (neighbors.LocalOutlierFactor(5, novelty=True), "float32", {}),
        (svm.OneClassSVM(), "float32", {}),
        (cluster.KMeans(3), "float32", {}),
        (mixture.GaussianMixture(2), "float32", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else name_of(value),
)
def test_predictor(estimator, dtype, options):
    x, y = data(dtype=dtype)
    estimator = trained(estimator, x, y + x[:, 0])
    assert_predicts(results(from_sklearn(estimator, x, **options), x)[0], estimator.predict(x[TESTING]))


@pytest.mark.parametrize(
    "steps",
    [
        [preprocessing.RobustScaler(), preprocessing.Normalizer(), preprocessing.PolynomialFeatures()],
        [feature_selection.SelectKBest(k=3), preprocessing.Binarizer()],
        [preprocessing.KBinsDiscretizer(encode="onehot-dense")],
        [decomposition.KernelPCA(3, kernel="rbf")],
        [preprocessing.PowerTransformer()],
    ],
    ids=lambda steps: name_of(steps[0]),
)
def test_transformer(steps):
    x, y = data(missing=0.1)
    estimator = trained(make_pipeline(impute.SimpleImputer(), *steps), x, y)
    assert_predicts(results(from_sklearn(estimator, x), x)[0], estimator.transform(x[TESTING]))


def from_booster(estimator):
    types = [("x", FloatTensorType([None, 6]))]
    if isinstance(estimator, xgboost.XGBModel):
        return onnxmltools.convert_xgboost(estimator, initial_types=types)
    return onnxmltools.convert_lightgbm(estimator, initial_types=types, zipmap=False)


BOOSTING = {"n_estimators": 11, "n_jobs": 1}
LIGHT = {"min_child_samples": 3, "verbose": -1, **BOOSTING}


@pytest.mark.parametrize(
    "estimator", [xgboost.XGBClassifier(**BOOSTING), lightgbm.LGBMClassifier(**LIGHT)], ids=name_of
)
@pytest.mark.parametrize("classes", [2, 3])
def test_boosted_classifier_with_missing_values(estimator, classes):
    x, y = data(classes, missing=0.1)
    estimator = trained(estimator, x, (y - 3) // 2)
    assert_classifies(from_booster(estimator), estimator, x)


@pytest.mark.parametrize(
    "estimator", [xgboost.XGBRegressor(**BOOSTING), lightgbm.LGBMRegressor(**LIGHT)], ids=name_of
)
def test_boosted_regressor_with_missing_values(estimator):
    x, y = data(missing=0.1)
    estimator = trained(estimator, x, y)
    assert_predicts(results(from_booster(estimator), x)[0], estimator.predict(x[TESTING]))


def test_categorical_splits(random):
    x, y = data()
    x[:, 0] = random.integers(12, size=len(x))
    estimator = lightgbm.LGBMRegressor(min_data_per_group=2, cat_smooth=1, **LIGHT)
    estimator.fit(x[TRAINING], (y + 5 * (x[:, 0] % 3))[TRAINING], categorical_feature=[0])
    model = from_booster(estimator)
    assert b"BRANCH_EQ" in model.SerializeToString()
    assert_predicts(results(model, x)[0], estimator.predict(x[TESTING]))


def test_strings_in_and_maps_out(random):
    colors, sizes = ["red", "green", "blü", ""], ["small", "large"]
    x = np.stack([random.choice(colors, 211), random.choice(sizes, 211)], 1).astype(object)
    y = np.where(x[:, 0] == "red", "stop", np.where(x[:, 1] == "small", "go", "wait"))
    x[-1, 0] = "unseen"
    encoders = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [0]), (preprocessing.OrdinalEncoder(), [1])
    )
    for last in (LOGISTIC, FOREST, naive_bayes.MultinomialNB(), neighbors.KNeighborsClassifier()):
        estimator = trained(make_pipeline(encoders, last), x, y)
        content = from_sklearn(estimator, x.astype(str)).SerializeToString()
        labels, maps = tilefuse.InferenceSession(content).run(None, {"X": x[TESTING]})
        peer_labels, peer_maps = open_peer(content).run(None, {"X": x[TESTING]})
        assert labels.tolist() == peer_labels.tolist()
        assert maps == [pytest.approx(row, abs=TOLERANCE) for row in peer_maps]
        assert labels[:-1].tolist() == estimator.predict(x[TESTING])[:-1].tolist()
