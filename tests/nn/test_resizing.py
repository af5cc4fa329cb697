import pytest

import lazyml as lm
import lazyml.nn.functional as F
from tests.support.layers import cases, check_function, check_module


@cases(
    {"double": {"scale_factor": 2}, "bilinear": {"size": (7, 3), "mode": "bilinear"}},
    {
        "nearest": {"size": (7, 3)},
        "odd_factor": {"scale_factor": (1.7, 0.6)},
        "exact": {"size": 9, "mode": "nearest-exact"},
        "corners": {"size": (1, 9), "mode": "bilinear", "align_corners": True},
        "factor": {"scale_factor": 1.7, "mode": "bilinear"},
        "recomputed": {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True},
        "bicubic": {"size": (9, 4), "mode": "bicubic"},
        "area": {"size": (3, 2), "mode": "area"},
    },
)
def test_interpolation_matches_pytorch(device, case):
    check_module(lambda nn: nn.Upsample(**case), (2, 2, 4, 5))


def test_lines_and_volumes_are_interpolated():
    check_function(lambda f, x: f.interpolate(x, 7, mode="linear"), (1, 2, 3))
    check_function(lambda f, x: f.interpolate(x, (3, 2, 5), mode="trilinear"), (1, 1, 2, 3, 4))


@pytest.mark.parametrize("amounts", [(1, 2, 3, 0), (2, -1, -1, 1)])
@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_matches_pytorch(mode, amounts):
    value = 1.5 if mode == "constant" else None
    check_function(lambda f, x: f.pad(x, amounts, mode, value), (2, 2, 4, 5))


def test_shape_layers_match_pytorch(device):
    def build(nn):
        pads = nn.ZeroPad2d(1), nn.ReflectionPad2d((1, 0, 0, 1)), nn.ReplicationPad2d(1)
        return nn.Sequential(nn.Unflatten(1, (2, -1, 3)), *pads, nn.Flatten())

    check_module(build, (2, 12))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: F.interpolate(x),
        lambda x: F.interpolate(x, 3, 2.0),
        lambda x: F.interpolate(x, 3, mode="linear"),
        lambda x: F.interpolate(x, 3, align_corners=True),
        lambda x: F.pad(x, (1, 2, 3)),
        lambda x: F.pad(x, (4, 0), "reflect"),
        lambda x: F.pad(x, (-3, -3)),
    ],
)
def test_requests_with_no_meaning_are_refused(mistake):
    with pytest.raises(ValueError):
        mistake(lm.zeros((1, 1, 4, 4)))
