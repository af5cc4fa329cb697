"""The ways in which users of transformers, accelerate and peft name a device."""

import copy

import peft
import pytest
import tokenizers
import torch
import transformers
from torch.testing import assert_close

import lazyml.torch  # noqa: F401
from tests.support.processes import run_script

pytestmark = pytest.mark.slow

TOKENS = torch.randint(1, 32, (16, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
#: Where `transformers` puts a model that is not on our device.
USUAL = "cuda" if torch.cuda.is_available() else "cpu"


def llama(dropout=0.0):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        attention_dropout=dropout,
        tie_word_embeddings=True,
        initializer_range=0.3,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config)


def with_adapter(model, dropout=0.0):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=dropout)
    return peft.get_peft_model(model, config)


@pytest.fixture
def trainer(tmp_path):
    def make(model, model_init=None, **options):
        options = {"max_steps": 4, "save_strategy": "no", "learning_rate": 1e-2} | options
        settings = transformers.TrainingArguments(
            str(tmp_path), per_device_train_batch_size=2, disable_tqdm=True, **options
        )
        return transformers.Trainer(
            model, settings, train_dataset=DATA, eval_dataset=DATA[:4], model_init=model_init
        )

    return make


def devices(model):
    return {x.device.type for x in model.parameters()}


def weights(model):
    return {name: x.cpu() for name, x in model.state_dict().items()}


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2, "max_grad_norm": 0.1, "gradient_checkpointing": True}],
    ids=["plain", "accumulated"],
)
def test_training_follows_the_cpu_and_leaves_each_model_where_it_is(trainer, options):
    found = {}
    for device in ("lazyml", "cpu"):
        use_cpu = device == "cpu" and USUAL == "cuda"
        run = trainer(llama().to(device), use_cpu=use_cpu, **options)
        loss = run.train().training_loss
        assert devices(run.model) == {device} == {run.args.device.type, run.accelerator.device.type}
        found[device] = loss, run.evaluate()["eval_loss"], weights(run.model)
    assert_close(found["lazyml"], found["cpu"], rtol=1e-4, atol=1e-5)
    assert not torch.equal(found["cpu"][2]["lm_head.weight"], llama().lm_head.weight)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: llama(0.3), {}),
        (lambda: llama(0.3), {"bf16": True, "gradient_checkpointing": True}),
        (lambda: llama(), {"fp16": True, "gradient_accumulation_steps": 2}),
        (lambda: with_adapter(llama(), 0.3), {}),
    ],
    ids=["dropout", "bf16", "fp16", "lora"],
)
def test_a_resumed_run_ends_with_the_same_weights(trainer, tmp_path, make, options):
    if options.get("fp16"):
        pytest.importorskip("accelerate", "1.16", reason="earlier ones have a list of devices")
    whole = trainer(make().to("lazyml"), save_strategy="steps", save_steps=2, **options)
    whole.train()
    resumed = trainer(make().to("lazyml"), **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert devices(resumed.model) == {"lazyml"}
    assert_close(weights(resumed.model), weights(whole.model), rtol=1e-6, atol=1e-7)
    assert any(not torch.equal(x, weights(whole.model)[k]) for k, x in weights(make()).items())


def test_bf16_computes_products_in_bfloat16(trainer):
    model, seen = llama().to("lazyml"), set()
    model.lm_head.register_forward_hook(lambda _, __, y: seen.add((y.dtype, y.device.type)))
    trainer(model, bf16=True, max_steps=1).train()
    assert seen == {(torch.bfloat16, "lazyml")}


@pytest.mark.skipif(USUAL != "cpu", reason="the trainer moves the model to CUDA")
def test_bf16_is_still_refused_for_a_model_that_was_left_on_the_cpu(trainer):
    with pytest.raises(ValueError, match="move the model"):
        trainer(llama(), bf16=True)


def test_a_model_that_the_trainer_makes_stays_on_the_device(trainer):
    run = trainer(None, model_init=lambda: llama().to("lazyml"), max_steps=1)
    run.train()
    assert devices(run.model) == {"lazyml"}


def test_accelerates_variable_moves_a_model_and_use_cpu_moves_it_back(trainer, monkeypatch):
    assert devices(trainer(llama().to("lazyml"), use_cpu=True).model) == {"cpu"}
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "lazyml")
    assert devices(trainer(llama()).model) == {"lazyml"}


def test_transformers_may_be_imported_first(tmp_path):
    output, _ = run_script(f"""
        import transformers.trainer, lazyml.torch, torch
        settings = transformers.TrainingArguments({str(tmp_path)!r}, bf16=True)
        print(transformers.Trainer(torch.nn.Linear(1, 1).to("lazyml"), settings).model.bias.device)
    """)
    assert output == "lazyml:0\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that was saved from the device, with a tokeniser."""
    path = tmp_path_factory.mktemp("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(32)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(path)
    llama().to("lazyml").save_pretrained(path)
    return str(path)


@pytest.mark.parametrize("device_map", ["lazyml", "lazyml:0", "auto", 0])
def test_a_saved_model_loads_onto_the_device(folder, device_map):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device_map)
    assert devices(model) == {"lazyml"}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_close(weights(model), weights(llama()), rtol=0, atol=0)


def test_a_loaded_model_can_be_moved_and_then_trained(folder, trainer):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to("lazyml")
    trainer(model, max_steps=1).train()
    assert devices(model) == {"lazyml"}
    assert not torch.equal(model.lm_head.weight.cpu(), llama().lm_head.weight)


@pytest.mark.parametrize("device", ["lazyml", "cpu"])
def test_a_saved_adapter_loads_and_merges(tmp_path, device):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    tuned = peft.get_peft_model(llama(), config)
    copy.deepcopy(tuned).to("lazyml").save_pretrained(tmp_path)
    merged = peft.PeftModel.from_pretrained(llama().to(device), tmp_path).merge_and_unload()
    assert devices(merged) == {device}
    assert_close(weights(merged), weights(tuned.merge_and_unload()))


@pytest.mark.parametrize(
    "options", [{"device": "lazyml"}, {"device_map": "lazyml"}, {"device_map": "auto"}]
)
def test_a_pipeline_runs_where_it_is_told(folder, options):
    ours, theirs = (transformers.pipeline("text-generation", folder, **x) for x in (options, {}))
    assert (devices(ours.model), devices(theirs.model)) == ({"lazyml"}, {USUAL})
    settings = {"max_new_tokens": 3, "do_sample": False}
    assert ours("w3 w4", **settings) == theirs("w3 w4", **settings)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"cache_implementation": "static"},
        {"do_sample": True, "top_k": 1},
        {"do_sample": True, "top_p": 1e-3, "temperature": 0.7},
    ],
    ids=lambda options: " ".join(options),
)
def test_generate_gives_the_cpus_tokens(options):
    mask = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])

    def tokens(device):
        inputs = {"input_ids": TOKENS[:2, :4].to(device), "attention_mask": mask.to(device)}
        return llama().to(device).eval().generate(**inputs, max_new_tokens=5, **options).tolist()

    assert tokens("lazyml") == tokens("cpu")


def test_sampling_follows_the_models_probabilities_and_the_seed():
    model, prompt, count = llama().eval(), TOKENS[:1, :2], 2000
    chances = model(prompt).logits[0, -1].softmax(0).detach()
    model.to("lazyml")

    def draw(seed):
        torch.manual_seed(seed)
        prompts = prompt.expand(count, -1).to("lazyml")
        return model.generate(prompts, max_new_tokens=1, do_sample=True, top_k=0)[:, -1].cpu()

    assert torch.equal(draw(0), draw(0)) and not torch.equal(draw(0), draw(1))
    deviations = draw(0).bincount(minlength=32) - count * chances
    assert (deviations.abs() < 4 * (count * chances).sqrt() + 1).all()
