"""What OpInfo's small, regular matrices do not reach."""

import pytest
import torch
from torch import linalg
from torch.testing import assert_close

import lazyml.torch  # noqa: F401


def random(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def assert_same(function, *operands, **tolerances):
    found = function(*(x.to("lazyml") for x in operands))
    assert_close(found, function(*operands), check_device=False, **tolerances)


def assert_valid_lu(a):
    packed, pivots = linalg.lu_factor(a.to("lazyml"))
    p, lower, upper = torch.lu_unpack(packed.cpu(), pivots.cpu())
    assert_close(p @ lower @ upper, a, rtol=1e-4, atol=1e-4)
    assert (pivots.cpu() > torch.arange(pivots.shape[-1])).all()


@pytest.mark.parametrize("shape", [(2, 70, 70), (140, 66), (66, 140)])
def test_lu_of_several_panels_has_lapacks_form(shape):
    assert_valid_lu(random(*shape))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(40, 40), (600, 3)])
def test_lu_has_lapacks_form_on_a_gpu(vulkan, shape):
    assert_valid_lu(random(*shape, dtype=torch.float32))


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 8, 9, 16, 17])
def test_pivots_of_the_longest_cycles(count):
    for shift in (1, -1):
        assert_same(linalg.lu_factor, torch.eye(count).roll(shift, 0))


def test_any_pivots_unpack_and_bad_ones_raise():
    pivots = torch.tensor([[3, 1, 5, 2, 4], [5, 5, 5, 5, 1]], dtype=torch.int32)
    assert_same(torch.lu_unpack, random(2, 5, 5), pivots)
    with pytest.raises(ValueError, match="Pivots must be from 1 to 5"):
        torch.lu_unpack(random(2, 5, 5).to("lazyml"), pivots.to("lazyml") + 1)[0].cpu()


def test_info_names_the_pivot_that_fails(device):
    a = torch.diag_embed(torch.tensor([[1.0, 2, 3], [1, 0, 3], [1, 2, -1], [0, 0, 0]]))
    assert_same(lambda a: (linalg.cholesky_ex(a).info, linalg.inv_ex(a).info), a)


@pytest.mark.parametrize(
    "function",
    [
        linalg.cholesky,
        linalg.inv,
        lambda a: linalg.solve(a, a),
        lambda a: linalg.inv_ex(a, check_errors=True),
        lambda a: linalg.cholesky_ex(a, check_errors=True),
    ],
)
def test_failures_raise_at_the_call_in_pytorchs_words(function):
    a = torch.stack([torch.eye(3), torch.ones(3, 3)])
    with pytest.raises(linalg.LinAlgError) as expected:
        function(a)
    with pytest.raises(linalg.LinAlgError) as found:
        function(a.to("lazyml"))
    assert str(found.value) == str(expected.value)


def test_an_svd_of_nan_raises_when_it_is_read():
    with pytest.raises(linalg.LinAlgError, match="failed to converge"):
        linalg.svdvals(torch.full((3, 3), torch.nan, device="lazyml")).cpu()


@pytest.mark.parametrize("function", [linalg.eigvals, linalg.eigh, linalg.svd, linalg.pinv])
def test_a_gpu_hands_no_matrix_to_the_host(vulkan, function):
    with pytest.raises(NotImplementedError, match="To run it on the CPU"):
        function(torch.zeros(100, 100, device="lazyml"))


def test_least_squares_by_default_allow_a_deficient_rank():
    a = random(6, 2) @ random(2, 4)
    assert_same(lambda a, b: linalg.lstsq(a, b).rank, a, random(6, 3))
    found = linalg.lstsq(a.to("lazyml"), random(6, 3).to("lazyml")).solution
    assert_close(found.cpu(), linalg.pinv(a) @ random(6, 3))


def test_each_matrix_exponential_of_a_batch_has_its_own_scale():
    a = random(3, 4, 4)
    a = (a - a.mT) * torch.tensor([1e-6, 1, 1e3]).view(3, 1, 1)
    assert_same(linalg.matrix_exp, a, rtol=0, atol=1e-11)
    assert linalg.matrix_exp(torch.full((2, 2), torch.inf, device="lazyml")).isnan().all()


def test_conjugating_in_place():
    assert_same(lambda a: a.clone().conj_physical_(), random(3, 2, dtype=torch.complex64))


def test_a_signal_returns_from_its_spectrogram():
    signal, window = random(2, 400).to("lazyml"), torch.hann_window(64).double().to("lazyml")
    spectrogram = torch.stft(signal, 64, window=window, return_complex=True)
    assert_close(torch.istft(spectrogram, 64, window=window).cpu(), signal.cpu())


@pytest.mark.parametrize("p", [0.5, 2, 3, torch.inf])
def test_equal_rows_have_a_finite_gradient_of_their_distance(p):
    def gradient(x):
        return torch.autograd.grad(torch.pdist(x.requires_grad_(), p).sum(), x)

    assert_same(gradient, random(3, 2).repeat(2, 1))
