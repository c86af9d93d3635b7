import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression

import bnnz
from tests.problems import reference


@pytest.mark.parametrize(
    "row", list(reference("linear_exact").itertuples()), ids=lambda row: row.split
)
def test_splits_give_the_known_linear_evidence_and_loss(row):
    train, test = bnnz.datasets.boston(split=row.split)
    design, held_out = (np.c_[part.x, np.ones(253)] for part in (train, test))
    exact = stats.multivariate_normal(cov=design @ design.T + np.eye(253)).logpdf(train.y)
    weights = np.linalg.solve(design.T @ design + np.eye(14), design.T @ train.y)
    assert exact == pytest.approx(row.log_evidence_fixed, abs=1e-3)
    assert np.mean((held_out @ weights - test.y) ** 2) == pytest.approx(
        row.test_mse_fixed, abs=1e-5
    )


def test_raw_table_and_raw_split():
    x, y = bnnz.datasets.boston(raw=True)
    assert x.shape == (506, 13)
    assert (x.loc[0, "RM"], y[0]) == (6.575, 24.0)
    train, test = bnnz.datasets.boston(split=3, raw=True)
    assert sorted([*train.x.index, *test.x.index]) == list(range(506))
    whitened = (test.y - train.y.mean()) / train.y.std(ddof=0)
    np.testing.assert_allclose(whitened, bnnz.datasets.boston(split=3)[1].y)


@pytest.mark.parametrize("split", [None, 0, 11, 1.5, "7"])
def test_bad_split(split):
    with pytest.raises((ValueError, TypeError), match="split"):
        bnnz.datasets.boston(split=split)


def test_teacher_is_seeded_and_curation_leaves_the_easier_rows():
    train, test = bnnz.datasets.teacher((10,), num_train=50, num_test=2000, seed=3)
    assert (train.x.shape, test.x.shape, set(test.y)) == ((50, 5), (2000, 5), {0, 1, 2})
    np.testing.assert_equal(bnnz.datasets.teacher((10,), num_train=50, seed=3)[0], train)
    curated = bnnz.datasets.teacher((10,), num_test=2000, num_votes=4, seed=3)[1]
    plain, easy = (LogisticRegression().fit(*data).score(*data) for data in (test, curated))
    assert easy > plain + 4 * (0.5 / 2000) ** 0.5
