"""Fine-tunes a pretrained causal language model on a text file, with hotops.patch and Trainer."""

import argparse
import math
import sys
from pathlib import Path

import torch
import transformers

import hotops
from arguments import positive_int
from corpus import read_text

HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 256

Examples = list[dict[str, torch.Tensor]]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="a plain, .gz, .bz2 or .xz file")
    add("--encoding", default="utf-8-sig", help="of the text")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    add("--out", type=Path, default="runs/finetuned", help="a new folder for the tuned model")
    add("--steps", type=positive_int, default=200, help="optimizer steps")
    add("--batch-size", type=positive_int, default=8, help="sequences a step")
    add("--context", type=positive_int, default=512, help="tokens a sequence")
    add("--learning-rate", type=float, default=1e-4, help="at its peak")
    add("--cpu", action="store_true", help="use no GPU")
    arguments = parser.parse_args(argv)
    if arguments.context < 2:
        parser.error("--context must be at least 2: one token, and the next to predict")
    if not 0 < arguments.learning_rate < math.inf:
        parser.error(
            f"--learning-rate must be positive and finite, but is {arguments.learning_rate}"
        )
    return arguments


def split_examples(tokens: list[int], context: int, bos: int | None) -> tuple[Examples, Examples]:
    """Sequences to train on, and those from the end of the text that are held out."""
    if len(tokens) < 2 * context:
        raise ValueError(
            f"the text has {len(tokens)} tokens, and a context of {context} needs at least "
            f"{2 * context}. Use a longer text or a shorter --context"
        )
    # Where the tokenizer begins a text with `bos`, the model expects it before every sequence.
    start, body = torch.tensor(tokens).tensor_split([int(tokens[0] == bos)])
    length = context - len(start)
    sequences = (torch.cat([start, part]) for part in body.unfold(0, length, length))
    examples = [{"input_ids": ids, "labels": ids} for ids in sequences]
    held_out = min(MOST_HELD_OUT, math.ceil(HELD_OUT_SHARE * len(examples)))
    return examples[:-held_out], examples[-held_out:]


def training_arguments(arguments: argparse.Namespace) -> transformers.TrainingArguments:
    on_gpu = not arguments.cpu and torch.cuda.is_available()
    return transformers.TrainingArguments(
        output_dir=str(arguments.out),
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch_size,
        per_device_eval_batch_size=arguments.batch_size,
        learning_rate=arguments.learning_rate,
        warmup_steps=arguments.steps // 10,
        logging_steps=max(1, arguments.steps // 10),
        use_cpu=not on_gpu,
        bf16=on_gpu and torch.cuda.is_bf16_supported(including_emulation=False),
        prediction_loss_only=True,
        save_strategy="no",
    )


def finetune(arguments: argparse.Namespace) -> None:
    if arguments.out.exists() and any(arguments.out.iterdir()):
        raise ValueError(f"{arguments.out} is not empty. Pass another --out")
    text = read_text(arguments.text, arguments.encoding)
    # bfloat16 weights would round small updates away, so only the arithmetic uses it.
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    longest = getattr(model.config, "max_position_embeddings", math.inf)
    if arguments.context > longest:
        raise ValueError(f"the model takes at most {longest} tokens. Use a shorter --context")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer.encode(text, verbose=False)
    training, held_out = split_examples(tokens, arguments.context, tokenizer.bos_token_id)

    print(hotops.patch(model))  # The only line that differs from a plain transformers script.

    trainer = transformers.Trainer(
        model,
        training_arguments(arguments),
        data_collator=transformers.default_data_collator,
        train_dataset=training,
        eval_dataset=held_out,
        processing_class=tokenizer,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    if not math.isfinite(after):
        raise ValueError("the loss is no longer finite. Try a lower --learning-rate")
    trainer.save_model()
    print(f"Held-out loss: {before:.4f} before, {after:.4f} after")
    print(f"The model is saved in {arguments.out}")


def main(argv: list[str] | None = None) -> int:
    try:
        finetune(parse_arguments(argv))
    except (OSError, ValueError) as error:
        print(f"finetune.py: error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
