"""Published weights, against onnxruntime."""

import io
import json
import warnings
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file

import lazyml as lm
from tests.support.devices import require
from tests.support.hub import model_folder
from tests.support.resnet import reference_logits

pytestmark = pytest.mark.slow

LINES = ["The ferry leaves at seven.", "Rain.", "Nobody had told the café that it was famous."]


def assert_as_onnxruntime(source, batches):
    session, model = onnxruntime.InferenceSession(source), lm.onnx.load(source)
    with lm.no_grad():
        for inputs in batches:
            expected = session.run(None, inputs)[0]
            assert_allclose(model(**inputs)[0].numpy(), expected, rtol=0, atol=1e-4)
        return lm.schedule(*model(**inputs)).kernels


def test_minilm_matches_and_reaches_the_attention_kernel(device):
    name = "Xenova/all-MiniLM-L6-v2"
    encoded = list(map(lm.models.load_tokenizer(name).encode, LINES))

    def inputs(rows):
        ids = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows], np.int64)
        return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids * 0}

    path = huggingface_hub.hf_hub_download(name, "onnx/model.onnx")
    kernels = assert_as_onnxruntime(path, [inputs(encoded[:count]) for count in (1, 2, 3)])
    if device.capabilities.parallel:
        assert sum(kernel.name.startswith("attention") for kernel in kernels) == 6


class ResNet(torch.nn.Module):
    def forward(self, x):
        return reference_logits(self.weights, x)


def test_an_exported_resnet_18_matches(device, rng):
    theirs, file = ResNet(), io.BytesIO()
    theirs.weights = load_file(f"{model_folder('timm/resnet18.a1_in1k')}/model.safetensors")
    images = rng.normal(size=(3, 3, 64, 64)).astype(np.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
        torch.onnx.export(theirs, (torch.tensor(images),), file, **options)
    assert_as_onnxruntime(file.getvalue(), [{"x": images[:count]} for count in (1, 3)])


def test_a_piper_voice_speaks():
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, settings = (
        Path(huggingface_hub.hf_hub_download("rhasspy/piper-voices", name + end))
        for end in ("", ".json")
    )
    table = json.loads(settings.read_text("utf-8"))["phoneme_id_map"]
    hello = "h\u0259l\u02c8o\u028a."
    ids = [table[sign][0] for sign in "_".join(f"^{hello}$")]
    text = {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)])}
    # The noise in the sound, the length of a phoneme, and the noise in that length.
    plain, noisy = (text | {"scales": np.float32([noise, 1, 0])} for noise in (0, 0.667))
    (expected,) = onnxruntime.InferenceSession(path).run(None, plain)
    with lm.default_device(require("cpu")), lm.no_grad():
        voice = lm.onnx.load(path)
        sound, first, second = (voice(**feed)[0].numpy() for feed in (plain, noisy, noisy))
    assert_allclose(sound, expected, rtol=0, atol=1e-4)
    assert sound.size > 22_050 / 4 and sound.std() > 0.01
    assert 0.5 < first.std() / sound.std() < 2
    assert abs(first - second).max() > 0.01
