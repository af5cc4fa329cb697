"""Published GPT-2 and SmolLM2 weights."""

import functools
from pathlib import Path

import numpy as np
import pytest
import transformers
from numpy.testing import assert_allclose

import lazyml as lm
import lazyml.nn.functional as F
from lazyml.cli import main
from tests.support.hub import model_folder
from tests.support.transformers_models import greedy, outputs

pytestmark = pytest.mark.slow

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_logits_and_greedy_tokens_are_those_of_transformers(device, name):
    folder = model_folder(name)
    ids = [lm.models.load_tokenizer(folder).encode("The lighthouse keeper climbed the stairs and")]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32").eval()
    ours = lm.models.from_pretrained(folder)
    with lm.no_grad():
        assert_allclose(ours(ids).numpy(), outputs(theirs, ids), rtol=0, atol=1e-3)
    assert ours.generate(ids, 8).tolist() == greedy(theirs, ids, 8)


@functools.cache
def perplexity(format):
    folder, text = model_folder(SMOL), Path(__file__).with_name("page.txt").read_text()
    ids = np.array(lm.models.load_tokenizer(folder).encode(text))
    model = lm.models.from_pretrained(folder)
    with lm.no_grad():
        logits = (model.quantize(format) if format else model)(ids[None, :-1])
        return lm.exp(F.cross_entropy(logits[0], ids[1:])).item()


@pytest.mark.parametrize(("format", "most"), [("Q8_0", 1.02), ("Q4_0", 1.5)])
def test_quantising_raises_perplexity_only_so_far(format, most):
    print(f"{format}: {perplexity(format):.2f}, from {perplexity(None):.2f}")
    assert perplexity(None) != perplexity(format) < most * perplexity(None)


def test_the_command_answers_through_the_chat_template(capsys):
    assert main(["generate", model_folder(SMOL), "What is the capital of France?", "-n", "12"]) == 0
    output, report = capsys.readouterr()
    assert "Paris" in output and "tokens/s" in report
