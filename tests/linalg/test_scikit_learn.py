"""With array API dispatch, scikit-learn's estimators run on tensors, and agree with NumPy.

SciPy reads its switch for that when it is imported, so they run in a process of their own.
"""

import os
import subprocess
import sys

import numpy as np
import pytest

import lazyml as lm
from tests.support.processes import ROOT


def estimators():
    from sklearn.decomposition import PCA
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.linear_model import Ridge
    from sklearn.mixture import GaussianMixture

    mixture = {"init_params": "random_from_data", "random_state": 0, "max_iter": 50}
    return [
        (PCA(3, svd_solver="full"), "transform", "score_samples"),
        (PCA(3, svd_solver="covariance_eigh"), "transform"),
        (
            PCA(3, svd_solver="randomized", power_iteration_normalizer="QR", random_state=0),
            "transform",
        ),
        (Ridge(solver="svd"), "predict"),
        (LinearDiscriminantAnalysis(), "predict", "predict_proba"),
        (GaussianMixture(3, **mixture), "predict", "score_samples"),
    ]


def compare(dtype, tolerance):
    import sklearn

    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=101)
    data = (rng.normal(size=(101, 5)) + 3 * rng.normal(size=(3, 5))[labels]).astype(dtype)
    for estimator, *methods in estimators():
        reference = sklearn.clone(estimator).fit(data, labels)
        with sklearn.config_context(array_api_dispatch=True):
            estimator.fit(lm.asarray(data), lm.asarray(labels))
            results = [getattr(estimator, method)(lm.asarray(data)) for method in methods]
        for method, result in zip(methods, results, strict=True):
            assert isinstance(result, lm.Tensor)
            wanted = getattr(reference, method)(data)
            np.testing.assert_allclose(result, wanted, tolerance, tolerance, err_msg=f"{estimator}")


@pytest.mark.slow
def test_estimators_agree_with_numpy():
    code = "from tests.linalg.test_scikit_learn import *; compare('f4', 2e-4); compare('f8', 1e-9)"
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)
