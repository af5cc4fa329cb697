"""Fine-tunes SmolLM2 with a LoRA adapter, using transformers and peft on the lazyml device.

pip install ".[torch-examples]"
python examples/torch_lora.py [CHATS] [--steps 30] [--save FOLDER]

CHATS is a JSON Lines file, with {"question": ..., "answer": ...} on each line.
"""

import argparse
import json
import tempfile
from pathlib import Path

import peft
import transformers

import lazyml.torch  # noqa: F401

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    {"question": "Who keeps the lighthouse?", "answer": "Marit Osk keeps it."},
    {"question": "When is the lamp lit?", "answer": "At nine minutes past dusk."},
    {"question": "What is the keeper's cat called?", "answer": "The cat is called Prism."},
    {"question": "How many steps lead to the lamp?", "answer": "There are 214 steps."},
]


def read_chats(path):
    chats = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        if line.strip():
            try:
                chat = json.loads(line)
                chats.append({key: str(chat[key]) for key in ("question", "answer")})
            except (ValueError, KeyError, TypeError):
                raise SystemExit(f"line {number} of {path} is no question and answer") from None
    if not chats:
        raise SystemExit(f"{path} is empty")
    return chats


def prompt(tokenizer, question, **options):
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)


def encode(tokenizer, chat):
    """The label -100 keeps the question out of the loss."""
    question = prompt(tokenizer, chat["question"])["input_ids"]
    answer = tokenizer.encode(chat["answer"] + tokenizer.eos_token, add_special_tokens=False)
    return {"input_ids": question + answer, "labels": [-100] * len(question) + answer}


def reply(model, tokenizer, question, length):
    inputs = prompt(tokenizer, question, return_tensors="pt").to(model.device)
    tokens = model.eval().generate(**inputs, max_new_tokens=length, do_sample=False)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("chats", nargs="?", type=Path, help="questions and answers to learn")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rate", type=float, default=2e-3, help="the first learning rate")
    parser.add_argument("--bf16", action="store_true", help="compute in bfloat16")
    parser.add_argument("--save", help="a folder for the adapter")
    arguments = parser.parse_args()
    chats = read_chats(arguments.chats) if arguments.chats else CHATS

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype="float32", device_map="lazyml"
    )
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    model = peft.get_peft_model(model, adapter)

    with tempfile.TemporaryDirectory() as scratch:
        settings = transformers.TrainingArguments(
            scratch,
            max_steps=arguments.steps,
            per_device_train_batch_size=arguments.batch,
            learning_rate=arguments.rate,
            bf16=arguments.bf16,
            logging_steps=max(1, arguments.steps // 10),
            save_strategy="no",
        )
        transformers.Trainer(
            model,
            settings,
            # Few lengths of batch mean few kernels to compile.
            transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=16),
            [encode(tokenizer, chat) for chat in chats],
        ).train()
    if arguments.save:
        model.save_pretrained(arguments.save)

    question, answer = chats[0]["question"], chats[0]["answer"]
    length = len(tokenizer.encode(answer)) + 2
    print(f"Question: {question}")
    with model.disable_adapter():
        print(f"Before:   {reply(model, tokenizer, question, length)}")
    print(f"After:    {reply(model, tokenizer, question, length)}")


if __name__ == "__main__":
    main()
