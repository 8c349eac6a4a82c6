"""Fine-tunes a pretrained causal language model on text or token shards. Run it again to resume."""

import argparse
import contextlib
import hashlib
import json
import math
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import filelock
import torch
import transformers

import hotops

# The names of files that hold documents as records. Any other file is read as one text.
RECORDS = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|pq|arrows?|feather)(\.\w+)?$", re.IGNORECASE)


class StoreOnce(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        if vars(self).setdefault("first", value) != value:
            parser.error(f"{option} is given twice")
        setattr(namespace, self.dest, value)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.register("action", None, StoreOnce)
    add = parser.add_argument
    add("text", type=Path, help="a text file, a corpus's file or folder, or a folder of shards")
    add("--format", help="of the corpus, as for `hotops tokenize` (by each file's name)")
    add("--field", help="the field or column with the corpus's text (text)")
    add("--encoding", help="of the text (UTF-8)")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="Hub name or folder (%(default)s)")
    add("--out", type=Path, default="runs/finetuned", help="a new folder (%(default)s)")
    add("--steps", type=int, default=200, help="optimizer steps (200)")
    add("--batch-size", type=int, default=8, help="sequences a step, on each GPU (8)")
    add("--context", type=int, default=512, help="tokens a sequence (512)")
    add("--learning-rate", type=float, default=1e-4, help="at its peak (1e-4)")
    add("--save-every", type=int, default=100, help="steps between checkpoints (100)")
    add("--cpu", action="store_true", help="use no GPU")
    args = parser.parse_args(argv)
    for name in ("steps", "batch_size", "context", "learning_rate", "save_every"):
        if not (floor := int(name == "context")) < getattr(args, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be finite and above {floor}")
    return args


def split_examples(tokens: list[int], context: int, bos: int | None) -> tuple[Any, Any]:
    """Sequences to train on, and the last tenth (at most 256) to hold out."""
    if len(tokens) < 2 * context:
        raise ValueError(f"the text has {len(tokens)} tokens, too few for --context {context}")
    # If the tokenizer starts a text with `bos`, the model expects it before every sequence.
    start, body = torch.tensor(tokens).tensor_split([int(tokens[0] == bos)])
    length = context - len(start)
    sequences = (torch.cat([start, part]) for part in body.unfold(0, length, length))
    examples = [{"input_ids": ids, "labels": ids} for ids in sequences]
    held_out = min(256, math.ceil(len(examples) / 10))
    return examples[:-held_out], examples[-held_out:]


def text_examples(args: argparse.Namespace, tokenizer: Any) -> tuple[Any, Any, object]:
    """The examples to train on and to hold out, and what tells this data from any other."""
    has_records = args.format != "text" if args.format else RECORDS.search(args.text.name)
    if has_records or args.field or args.text.is_dir():
        options = {"format": args.format, "field": args.field, "encoding": args.encoding}
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        tokens = []
        for texts in filter(None, hotops.data.read_documents(args.text, **options)):
            for ids in tokenizer(texts, verbose=False)["input_ids"]:
                tokens += ids if ids[-1:] == end else ids + end
    else:
        tokens = tokenizer.encode(hotops.data.read_text(args.text, args.encoding), verbose=False)
    return *split_examples(tokens, args.context, tokenizer.bos_token_id), tokens


def shard_examples(args: argparse.Namespace, tokenizer: Any) -> tuple[Any, Any, object]:
    if args.format or args.field or args.encoding:
        raise ValueError("--format, --field and --encoding don't apply to a folder of shards")
    dataset = hotops.data.TokenDataset(args.text, args.context)
    id_in_shards, vocab = dataset.tokenizer().token_to_id, tokenizer.get_vocab()
    differs = any(id_in_shards(token) not in (id, None) for token, id in vocab.items())
    if differs or dataset.vocab_size > max(vocab.values()) + 1:
        raise ValueError(
            f"{args.text} has another tokenizer. Make it with --tokenizer {args.model}"
        )
    identity = hotops.data.TokenLoader(dataset, 1, rank=0, world_size=1).state_dict()
    return *dataset.split(min(0.1, 256 / len(dataset))), identity


def finetune(args: argparse.Namespace) -> None:
    args.text.stat()  # A mistyped name fails before the model is downloaded.
    # bfloat16 weights would round small updates away, so only the arithmetic uses it.
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if args.context > (longest := getattr(model.config, "max_position_embeddings", math.inf)):
        raise ValueError(f"the model takes at most {longest} tokens. Use a shorter --context")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    examples = shard_examples if any(args.text.glob("tokens-*.npy")) else text_examples
    training, held_out, data = examples(args, tokenizer)

    print(hotops.patch(model))  # All that a plain transformers script needs to add.

    # The checkpoints' folder is named for the run, so that no other run resumes from them.
    run = [args.model, args.steps, args.batch_size, args.context, args.learning_rate, data]
    work = args.out / f"unfinished-{hashlib.sha256(json.dumps(run).encode()).hexdigest()[:16]}"
    on_gpu = not args.cpu and torch.cuda.is_available()
    settings = transformers.TrainingArguments(
        output_dir=str(work),
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        learning_rate=args.learning_rate,
        warmup_steps=args.steps // 10,
        logging_steps=max(1, args.steps // 10),
        save_steps=args.save_every,
        save_total_limit=1,
        use_cpu=not on_gpu,
        bf16=on_gpu and torch.cuda.is_bf16_supported(including_emulation=False),
        prediction_loss_only=True,
    )
    lock = args.out / f".lock{settings.process_index}"
    with filelock.FileLock(lock, timeout=0), contextlib.ExitStack() as cleanup:
        cleanup.callback(lock.unlink)
        # Trainer writes this file last, so a checkpoint that has it is whole.
        saved = sorted(work.glob("*/trainer_state.json"), key=lambda path: path.stat().st_mtime)
        others = (path for path in args.out.rglob("[!.]*") if work not in path.parents)
        if not saved and any(path.is_file() for path in others):
            raise ValueError(f"{args.out} is not empty, and has no checkpoint of this run")
        # Trainer's own collator would add a mask, under which packed documents see each other.
        trainer = transformers.Trainer(
            model, settings, transformers.default_data_collator, training, held_out, tokenizer
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train(resume_from_checkpoint=str(saved[-1].parent) if saved else None)
        after = trainer.evaluate()["eval_loss"]
        if math.isfinite(after):
            trainer.save_model(str(args.out))
        if trainer.is_world_process_zero():
            shutil.rmtree(work)
    if not math.isfinite(after):
        raise ValueError("the loss is no longer finite. Try a lower --learning-rate")
    print(f"Held-out loss: {before:.4f} before, {after:.4f} after. The model is in {args.out}")


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    try:
        finetune(args)
    except (OSError, ValueError) as error:
        is_busy = isinstance(error, filelock.Timeout)
        cause = f"another job is writing to {args.out}" if is_busy else error
        print(f"finetune.py: error: {cause}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
