"""A sample of `tools/torch-check models`, and that its judge can tell wrong from right."""

import pytest
import torch

from tools.torch_checks import gradients
from tools.torch_checks.outcomes import Verdict

VARIED = [
    *(
        f"transformers/{name}"
        for name in "bert t5 gemma3_text mixtral deepseek_v32 qwen3_next mamba deberta-v2 fnet "
        "longformer clip convnext whisper wav2vec2 detr".split()
    ),
    *(f"timm/{name}" for name in "resnet efficientnet swin_transformer sequencer".split()),
    "diffusers/unet",
    "diffusers/vae",
]


def assert_passes(name, compiled=False):
    outcome = gradients.check(name, compiled)
    assert outcome.verdict is Verdict.PASSES, outcome.describe(verbose=True)


def test_a_llama_has_the_cpus_loss_and_gradients():
    assert_passes("transformers/llama")


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIED)
def test_varied_models_have_the_cpus_loss_and_gradients(name):
    assert_passes(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformers/llama", "timm/vision_transformer", "timm/densenet"])
def test_compiled_models_do_too(name):
    assert_passes(name, compiled=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformers/llama", "timm/convmixer"])
def test_models_do_on_vulkan(vulkan, name):
    assert_passes(name)


@pytest.mark.parametrize(
    ("spoil", "verdict"),
    [
        (lambda x: x * (1 + 1e-6), Verdict.PASSES),
        (lambda x: x * (1 + 1e-3), Verdict.WRONG),
        (lambda x: x.T, Verdict.WRONG),
        (lambda x: x.index_fill(0, torch.tensor(1), torch.nan), Verdict.WRONG),
    ],
)
def test_the_judge_allows_only_rounding(spoil, verdict):
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(4, 4), {"input": torch.randn(3, 4)}
    expected = gradients.results(model, inputs, "cpu")
    actual = expected | {"weight": spoil(expected["weight"])}
    assert gradients.judge(model, inputs, expected, actual)[0] is verdict


def test_a_model_that_draws_random_numbers_is_not_counted_as_right():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Dropout())
    inputs = {"input": torch.randn(8, 16)}
    first, second = (gradients.results(model, inputs, "cpu") for _ in range(2))
    assert gradients.judge(model, inputs, first, second)[0] is Verdict.UNJUDGED
