"""Published weights give the CPU's answers."""

import runpy

import numpy as np
import pytest
import sklearn.datasets
import soundfile
import torch
import transformers
from torch.testing import assert_close

import lazyml as lm
import lazyml.torch
from tests.support.devices import require
from tests.support.hub import model_folder
from tests.support.processes import ROOT
from tests.support.speech import WORDS, speech

pytestmark = pytest.mark.slow

#: Logits reach tens, and pass through up to thirty layers of float32.
LOGITS = {"rtol": 0, "atol": 1e-3}


def load(auto, name):
    folder = model_folder(name)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    return auto.from_pretrained(folder, dtype="float32"), processor


def generated(model, inputs, backend, **options):
    """The device's greedy tokens, once they and their logits have proved to be the CPU's."""
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **options)
    with lm.default_device(require(backend)):
        actual = model.to("lazyml").generate(**inputs.to("lazyml"), **options)
        assert actual.sequences.device.type == "lazyml"
        assert lazyml.torch.as_lazyml(actual.sequences).device is require(backend)
        assert actual.sequences.tolist() == expected.sequences.tolist()
        assert_close([x.cpu() for x in actual.logits], list(expected.logits), **LOGITS)
        return actual.sequences[0].tolist()


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
def test_whisper_hears_what_the_cpu_hears(backend):
    model, processor = load(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    inputs = processor(speech(16_000), sampling_rate=16_000, return_tensors="pt")
    tokens = generated(model, inputs, backend, language="en", max_new_tokens=5)
    assert WORDS in processor.decode(tokens).lower()


def test_t5_translates_as_on_the_cpu():
    model, tokenizer = load(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small")
    inputs = tokenizer("translate English to German: The house is old.", return_tensors="pt")
    assert "Das Haus ist alt" in tokenizer.decode(generated(model, inputs, "cpu", max_new_tokens=5))


def test_smollm2_answers_as_on_the_cpu():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = load(transformers.AutoModelForCausalLM, name)
    inputs = tokenizer("The capital of France is", return_tensors="pt")
    assert "Paris" in tokenizer.decode(generated(model, inputs, "cpu", max_new_tokens=4))


@torch.no_grad()
def test_vit_sees_what_the_cpu_sees():
    name = "google/vit-base-patch16-224"
    model, processor = load(transformers.AutoModelForImageClassification, name)
    inputs = processor(sklearn.datasets.load_sample_image("flower.jpg").copy(), return_tensors="pt")
    expected = model(**inputs).logits
    with lm.default_device(require("cpu")):
        actual = model.to("lazyml")(**inputs.to("lazyml")).logits
        assert actual.topk(5).indices.tolist() == expected.topk(5).indices.tolist()
        assert_close(actual.cpu(), expected, **LOGITS)


@pytest.mark.parametrize(
    ("rate", "channels", "kind"),
    [(8000, 1, "PCM_U8"), (44_100, 2, "PCM_16"), (48_000, 6, "PCM_32"), (16_000, 2, "FLOAT")],
)
def test_the_whisper_example_reads_every_kind_of_wav_alike(tmp_path, rate, channels, kind):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)

    soundfile.write(tmp_path / "a.wav", np.tile(tone(rate)[:, None], channels), rate, kind)
    read_sound = runpy.run_path(str(ROOT / "examples" / "torch_whisper.py"))["read_sound"]
    error = read_sound(tmp_path / "a.wav", 16_000) - tone(16_000)
    assert abs(error[100:-100]).max() < 2 / 128  # eight bits; the filter rings at the ends
