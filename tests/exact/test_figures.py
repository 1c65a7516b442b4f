"""The one function that makes figures of inner products."""

import numpy as np
import pytest

from rl4llm.exact.figures import HEADLINE, from_inner_products


def test_figures_are_those_of_the_vectors():
    true, means = np.array([3.0, 0.0]), np.array([[6.0, 0.0], [-3.0, 4.0]])
    found = from_inner_products(square=true @ true, along=means @ true, signal=(means**2).sum(-1), variance=2)
    expected = [[2, -1], [1, -0.6], [2, 2], [18, 12.5], [18, -4.5]]
    assert [found[name].tolist() for name in HEADLINE] == [pytest.approx(each) for each in expected]


@pytest.mark.filterwarnings("error")
def test_what_is_undefined_is_nan_without_a_warning():
    found = from_inner_products(square=[0, 1], along=0, signal=[0, -1], variance=[0, 1])
    assert np.isnan([found["scale"][0], found["snr"][0], *found["cosine"]]).all()
