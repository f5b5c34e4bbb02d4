"""Runs one operation's benchmarks on whichever devices are present, and prints Markdown tables."""

import argparse
import importlib
import json
import platform
import statistics
from pathlib import Path

import torch

OPERATIONS = (
    "loss",
    "transducer",
    "output_layer",
    "transducer_search",
    "transducer_beam",
    "transcription",
    "lstm",
    "models",
    "recurrent_cases",
    "gru",
    "digits",
    "in_jax",
    "greedy",
    "mask",
    "opencl",
    "beam",
    "align",
    "step",
    "data",
    "start",
)


def describe(device):
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    from ctckit.runtime.target import CPU_NAME

    return f"{platform.machine()} {CPU_NAME}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def cell(column, value):
    if isinstance(value, str):
        return value
    if "error" in column:
        return f"{value:.1e}"
    return f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def print_table(title, rows):
    """A column whose name ends in × is the peer's figure over ours, and gets a geometric mean and a worst."""
    printed = []
    for row in rows:
        if not printed:
            print(f"\n{title}\n\n| {' | '.join(row)} |\n|{'---|' * len(row)}")
        print(f"| {' | '.join(cell(*item) for item in row.items())} |", flush=True)
        printed.append(row)
    if len(printed) > 1 and any(column.endswith("×") for column in printed[0]):
        for label, summary in (("mean", statistics.geometric_mean), ("worst", min)):
            figures = [
                cell(column, summary(row[column] for row in printed)) if column.endswith("×") else ""
                for column in printed[0]
            ]
            print(f"| {label} | {' | '.join(figures[1:])} |", flush=True)
    return printed


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("operations", nargs="+", choices=OPERATIONS, metavar="OPERATION", help=", ".join(OPERATIONS))
    parser.add_argument("--device", choices=["cpu", "cuda"], help="only this one")
    parser.add_argument("--threads", type=int, help="for both sides on the CPU")
    parser.add_argument("--multiprocessors", type=int, metavar="N", help="of the GPU, for both sides; a multiple of 8")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the tables with this in their title")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU here")
    if options.threads:
        torch.set_num_threads(options.threads)
    if options.multiprocessors:
        from torch.cuda.green_contexts import GreenContext

        torch.zeros(1, device="cuda")  # a green context is a part of the primary one, which this opens
        context = GreenContext.create(num_sms=options.multiprocessors, device_id=0)
        context.set_context()
        torch.autograd.set_multithreading_enabled(False)  # autograd's own thread would have the whole card
    results = {}
    for name in [options.device] if options.device else ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        device = torch.device(name)
        print(f"\n## {describe(device)}")
        tables = results.setdefault(describe(device), {})
        for operation in options.operations:
            for title, rows in importlib.import_module(f"benchmarks.{operation}").tables(device):
                if options.only in title:
                    torch.manual_seed(0)
                    tables[title] = print_table(title, rows)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
