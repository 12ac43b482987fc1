import pytest

from dplib.evaluation.audit import approximate_dp_bound, audit, gaussian_dp_bound
from dplib.params.training import Privacy
from dplib.privacy.stream import SecretStream

CLAIM = Privacy(epsilon=4, delta=1e-5)
every_style = pytest.mark.parametrize("style", ["flat", "per_matrix", "automatic"])


@pytest.mark.parametrize(
    ("counts", "approximate", "gaussian"),
    [
        ((100_000, 1510, 1439), 2.676, 3.309),
        ((1000, 100, 75), 0.699, 1.006),
        ((1000, 100, 50), 0, 0),
    ],
)
def test_both_tests_give_the_known_bounds(counts, approximate, gaussian):
    assert approximate_dp_bound(*counts, 1e-5) == pytest.approx(approximate, abs=0.002)
    assert gaussian_dp_bound(*counts, 1e-5) == pytest.approx(gaussian, abs=0.002)


@every_style
def test_the_real_loop_leaks_much_of_its_claim_and_no_more(style):
    outcome = audit(CLAIM, 10_000, style, key=b"test")
    assert outcome.verdict == "consistent"
    assert 2 <= outcome.lower_bound < outcome.claimed_epsilon <= 4


@every_style
def test_halved_noise_is_caught(style, monkeypatch):
    add = SecretStream.add_noise_by_name
    monkeypatch.setattr(SecretStream, "add_noise_by_name", lambda own, x, std: add(own, x, std / 2))
    assert audit(CLAIM, 10_000, style, key=b"test").verdict == "violated"


def test_with_sampling_only_the_general_test_applies():
    outcome = audit(CLAIM, 4000, "flat", sample_rate=0.2, steps=10, key=b"test")
    assert outcome.gaussian_dp_bound is None
    assert 0.5 < outcome.lower_bound < 4


def test_an_audit_too_small_to_refute_the_claim_says_so():
    assert audit(Privacy(epsilon=8, delta=1e-5), 100, "flat", key=b"test").verdict == "inconclusive"
