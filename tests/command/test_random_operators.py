"""Random operators have the right distributions, and the same bits in every run."""

import math

import numpy as np
import pytest

from tests.command.model import assert_same_bits

X = {"x": np.zeros((3, 101, 211), np.float32)}
SHAPES = {"x": ["a", "b", "c"]}


def assert_uniform(values):
    """Kolmogorov and Smirnov's test, which true draws fail once in a thousand times."""
    ordered = np.sort(values.ravel())
    assert np.abs(ordered - np.linspace(0, 1, ordered.size)).max() < 1.95 / math.sqrt(ordered.size)


@pytest.mark.parametrize(("number", "dtype"), [(1, np.float32), (11, np.float64)])
def test_the_distributions(build, number, dtype):
    nodes = f"""y = RandomUniformLike<low = -1.0, high = 3.0, dtype = {number}>(x)
                z = RandomNormalLike<mean = 5.0, scale = 2.0, dtype = {number}>(x)"""
    uniform, normal = build(nodes, X, outputs="y z", shapes=SHAPES).run()
    assert uniform.dtype == normal.dtype == dtype
    assert_uniform((uniform + 1) / 4)
    assert_uniform(np.array([1 + math.erf((z - 5) / math.sqrt(8)) for z in normal.ravel()]) / 2)
    assert abs(np.corrcoef(normal.ravel()[1:], normal.ravel()[:-1])[0, 1]) < 0.02


def test_an_element_depends_on_its_position_alone(build):
    model = build("r = RandomUniformLike<seed = 1.0>(x) y = Transpose(r)", X, shapes=SHAPES)
    expected = model.run("--reference")
    for threads in [1, 3]:
        assert_same_bits(model.run("--threads", threads), expected)
    assert_same_bits(build("y = RandomUniform<seed = 1.0, shape = [9]>()", X).run(), expected.T.ravel()[:9])


def test_nodes_are_independent_unless_they_share_a_seed(build):
    nodes = """a = RandomNormalLike(x) b = RandomNormalLike(x) c = RandomNormalLike<seed = 1.0>(x)
               d = RandomNormalLike<seed = 2.0>(x) e = RandomNormalLike<seed = 2.0>(x)"""
    *others, twin = build(nodes, X, outputs="a b c d e", shapes=SHAPES).run()
    assert_same_bits(twin, others[-1])
    np.testing.assert_allclose(np.corrcoef([one.ravel() for one in others]), np.eye(4), atol=0.02)


def test_bernoulli_is_1_with_the_given_chance(build):
    chances = np.float32([0, 0.2, 1])
    drawn = build("y = Bernoulli<dtype = 9>(x)", {"x": np.tile(chances, (20_000, 1))}).run()
    assert drawn.dtype == bool
    np.testing.assert_allclose(drawn.mean(0), chances, atol=0.01)
    assert (drawn[:, [0, 2]] == [False, True]).all()


def test_multinomial_draws_each_class_by_its_share(build):
    shares = np.float32([[0, 0.7, 0.3, 0], [0.1, 0, 0.4, 0.5]])
    with np.errstate(divide="ignore"):
        drawn = build("y = Multinomial<sample_size = 20000>(x)", {"x": np.log(shares) + 3}).run()
    assert drawn.dtype == np.int32
    found = np.array([np.bincount(row, minlength=4) for row in drawn]) / 20_000
    np.testing.assert_allclose(found, shares, atol=0.015)
    assert not found[shares == 0].any()


@pytest.mark.parametrize(
    ("node", "complaint"),
    [("RandomNormal<shape = [-1]>()", "negative"), ("RandomUniformLike<dtype = 7>(x)", "draws floats")],
)
def test_a_refusal(build, node, complaint):
    assert complaint in build(f"y = {node}", X).refusal()
