"""Write a model as ONNX, which `uniter predict` or any program with onnxruntime can run."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a hub id, or a .pt file of the original code")
    add("--out", metavar="DIR", required=True, help="a new folder")
    add("--int8", action="store_true", help="multiply in 8 bits: faster and smaller, less exact")
    add("--tokenizer", help="default: the model's own, or for a .pt file bert-base-cased")


def run(arguments: argparse.Namespace) -> None:
    from uniter.inference.export import FILE, export

    out = arguments.out
    difference = export(arguments.model, out, arguments.int8, tokenizer=arguments.tokenizer)
    print(
        f"Wrote {out}/{FILE}. On random inputs, its logits are within {difference:.1g} of torch's"
    )
