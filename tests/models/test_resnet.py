import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file
from sklearn.datasets import load_sample_image

import lazyml as lm
from lazyml import nn
from tests.support.hub import model_folder
from tests.support.resnet import reference_logits


@pytest.mark.slow
def test_the_real_resnet_18_gives_pytorchs_logits_for_a_photograph(device):
    folder = model_folder("timm/resnet18.a1_in1k")
    photograph = load_sample_image("flower.jpg")[100:324, 200:424] / 255
    x = ((photograph - 0.45) / 0.225).astype(np.float32).transpose(2, 0, 1)[None]
    expected = reference_logits(load_file(f"{folder}/model.safetensors"), torch.tensor(x))
    with lm.no_grad():
        logits = lm.models.from_pretrained(folder)(lm.asarray(x))
    assert_allclose(logits.numpy(), expected, rtol=0, atol=1e-3)


def test_a_convolution_takes_its_batch_norm_and_relu_into_its_kernel(vulkan):
    block = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()).eval()
    lm.realize(*block.state_dict().values())
    image = lm.asarray(np.ones((2, 12, 12, 8)), lm.float32).permute(0, 3, 1, 2)
    with lm.no_grad():
        kernels = lm.schedule(block(image).permute(0, 2, 3, 1)).kernels
    computing = [kernel.operations for kernel in kernels if kernel.operations != ["copy"]]
    assert len(computing) == 1 and {"matmul", "rsqrt", "maximum"} <= set(computing[0])
