"""Runs benchmarks on whichever devices are present, and prints Markdown tables."""

import argparse
import importlib
import os
import statistics
from pathlib import Path

import torch

from benchmarks import stored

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
    """Returns the machine in a few words."""
    version = torch.__version__.partition("+")[0]
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {version}, cuDNN {torch.backends.cudnn.version()}"
    from ctckit.runtime.target import CPU_NAME

    return f"{torch.get_num_threads()} threads of a {CPU_NAME} processor, torch {version}"


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def summaries(rows):
    """Returns a row with the geometric mean of each ratio, and one with its least value."""
    if len(rows) < 2:
        return []
    label_column, *columns = rows[0]
    ratios = {name: [row[name] for row in rows] for name in columns if name.endswith("×")}
    if not ratios:
        return []
    mean = {name: statistics.geometric_mean(values) for name, values in ratios.items()}
    worst = {name: min(values) for name, values in ratios.items()}
    return [{label_column: "mean"} | mean, {label_column: "worst"} | worst]


def measure(title, rows, device):
    """Prints a table while its rows are measured, with each ratio's mean and worst, and returns it."""
    torch.manual_seed(0)
    table = stored.Table(describe(device), [])
    for row in rows:
        if not table.rows:
            print(f"\n{title}\n")
            print_row(row)
            print_row(["---"] * len(row))
        print_row(map(stored.figure, row.values()))
        table.rows.append(row)
    for row in summaries(table.rows):
        print_row(stored.figure(row.get(name, "")) for name in table.rows[0])
        table.rows.append(row)
    return table


def hold_to(multiprocessors):
    """Leaves both sides only a part of the GPU, for as long as the returned context is kept."""
    from torch.cuda.green_contexts import GreenContext

    torch.zeros(1, device="cuda")  # a green context is a part of the primary one, which this opens
    context = GreenContext.create(num_sms=multiprocessors, device_id=0)
    context.set_context()
    torch.autograd.set_multithreading_enabled(False)  # autograd's own thread would have the whole card
    return context


def read_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("operations", nargs="+", choices=OPERATIONS, metavar="OPERATION", help=", ".join(OPERATIONS))
    parser.add_argument("--device", choices=["cpu", "cuda"], help="only this one")
    parser.add_argument("--threads", type=int, help="for both sides on the CPU")
    parser.add_argument("--multiprocessors", type=int, metavar="N", help="of the GPU, for both sides; a multiple of 8")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="the tables with one in their title")
    parser.add_argument(
        "--save", type=Path, nargs="?", const=stored.FOLDER, metavar="FOLDER", help="by default benchmarks/results"
    )
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU here")
    return options


def run(operation, device, options):
    """Measures the chosen tables of one benchmark, and saves each as soon as it is whole."""
    for title, rows in importlib.import_module(f"benchmarks.{operation}").tables(device):
        if not any(text in title for text in options.only):
            continue
        if os.environ.get("CTCKIT_PLAN_FOR"):
            title += f", as planned for {os.environ['CTCKIT_PLAN_FOR']}"
        if options.multiprocessors:
            title += f", on {options.multiprocessors} multiprocessors"
        if options.threads:
            title += f", on {options.threads} threads"
        table = measure(title, rows, device)
        if options.save:
            stored.save(operation, device.type, title, table, options.save)


def main():
    options = read_options()
    if options.threads:
        torch.set_num_threads(options.threads)
    _context = hold_to(options.multiprocessors) if options.multiprocessors else None
    present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    for name in [options.device] if options.device else present:
        device = torch.device(name)
        print(f"\n## {describe(device)}")
        for operation in options.operations:
            run(operation, device, options)


if __name__ == "__main__":
    main()
