import re

import numpy as np
import pytest
import soundfile

import lazyml as lm
from tests.support.devices import require
from tests.support.hub import model_folder
from tests.support.processes import ROOT, run_script
from tests.support.speech import WORDS, speech

pytestmark = pytest.mark.slow


@pytest.fixture
def example(tmp_path):
    def run(name, *arguments, backend="vulkan"):
        require(backend)
        path = ROOT / "examples" / f"{name}.py"
        script = f"""
            import runpy
            os.chdir({str(tmp_path)!r})
            sys.path.insert(0, {str(path.parent)!r})
            sys.argv[1:] = {list(map(str, arguments))!r}
            runpy.run_path({str(path)!r}, run_name="__main__")
        """
        output, _ = run_script(script, LAZYML_BACKEND=backend)
        assert "Validation" not in output
        return output

    return run


@pytest.mark.parametrize("backend", ["numpy", "vulkan"])
def test_the_fusion_example_shows_glsl_and_draws_the_graph(example, tmp_path, backend):
    output = example("fusion", backend=backend)
    assert output.count("#version 460") == 2 and (tmp_path / "fusion.html").is_file()
    assert float(re.search(r"result by (\S+)\. ", output)[1]) < 1e-5


@pytest.mark.parametrize(
    ("name", "backend", "least"), [("mlp", "vulkan", 95), ("cnn", "numpy", 97)]
)
def test_networks_learn_to_read_digits(example, tmp_path, name, backend, least):
    assert float(example(f"digits_{name}", backend=backend).partition("%")[0]) > least
    assert (tmp_path / f"{name}_loss.png").is_file()


def test_the_search_finds_a_line_that_shares_no_word_with_the_question(example):
    assert "loaf" in example("sentence_search").splitlines()[0]


def test_a_lora_adapter_teaches_smollm2_an_answer(example, tmp_path):
    chat = '{"question": "Who keeps the lighthouse?", "answer": "Marit Osk."}'
    (tmp_path / "chats").write_text(f"\ufeff{chat}\r\n\r\n", encoding="utf-8")
    model = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    settings = "--steps 6 --batch 1 --rate 4e-3 --save adapter".split()
    output = example("torch_lora", "chats", "--model", model, *settings, backend="cpu")
    before, after = output.splitlines()[-2:]
    assert "Marit" not in before and after.split() == ["After:", "Marit", "Osk."]
    assert (tmp_path / "adapter" / "adapter_model.safetensors").is_file()


def test_whisper_transcribes_a_stereo_file_of_another_rate(example, tmp_path):
    sound = speech(44_100)
    soundfile.write(tmp_path / "a.wav", np.stack([0 * sound, sound], 1), 44_100, "PCM_24")
    model = model_folder("openai/whisper-tiny")
    assert WORDS in example("torch_whisper", "a.wav", "--model", model, backend="cpu").lower()


def test_a_small_gpt_learns_a_text(example, tmp_path):
    (tmp_path / "text").write_text("the tide comes in and the tide goes out. " * 30)
    sizes = "--steps 60 --batch 4 --length 32 --layers 1 --heads 1 --save weights".split()
    assert float(example("train_gpt", "text", *sizes, backend="cpu").split()[1]) < 2
    assert any(name.endswith("wte.weight") for name in lm.load(tmp_path / "weights"))


def test_turbulence_loses_only_the_energy_that_viscosity_takes(example, tmp_path):
    output = example("turbulence", *"--size 48 --time 2 --viscosity 0.002".split())
    lost, dissipated, enstrophy_lost = map(float, re.findall(r"([\d.]+)%", output))
    assert lost == pytest.approx(dissipated, rel=1e-3)
    assert 1 < lost < enstrophy_lost and (tmp_path / "turbulence.png").is_file()


def test_the_digits_models_accuracy_is_tabled_in_each_format(example):
    output = example("number_formats", backend="numpy")
    rows = [line.replace("%", "").split() for line in output.splitlines()[2:]]
    accuracy = {name: float(value) for name, value, _, _ in rows}
    error = {name: float(value) for name, _, _, value in rows}
    assert list(error) == "float32 float16 Q8_0 posit16_1 posit8_2 fixed16_8 fixed8_4".split()
    assert min(accuracy.values()) > 90
    assert 0 == error["float32"] < error["posit16_1"] < error["float16"] < error["Q8_0"]
    assert error["Q8_0"] < error["posit8_2"] and error["fixed16_8"] < error["fixed8_4"]
