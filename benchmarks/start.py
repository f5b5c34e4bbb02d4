"""What a new process waits for: importing, the help, and each operation's first call."""

import os
import subprocess
import sys
import tempfile
import time

SETUP = "import time, numpy as np, ctckit; scores = np.zeros((5, 3), 'float32')"
CALLS = {
    "the loss": ("", "ctckit.ctc_loss(scores, [1])"),
    "the loss and its gradient": ("", "ctckit.ctc_loss_and_grad(scores, [1])"),
    "alignment": ("", "ctckit.forced_align(scores, [1])"),
    "beam search": ("", "ctckit.BeamDecoder('_ab').decode(scores)"),
    "the LSTM, both passes": ("import torch", "ctckit.nn.LSTM(3, 3)(torch.tensor(scores))[0].sum().backward()"),
}


def tables(device):
    if device.type == "cpu":
        commands = {"import ctckit": ["-c", "import ctckit"], "ctckit --help": ["-m", "ctckit", "--help"]}
        yield (
            "Starting",
            ({"command": name, "s": min(whole(each) for _ in range(5))} for name, each in commands.items()),
        )
        yield "First calls", (first_call(name, *each) for name, each in CALLS.items())


def whole(arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
    return time.perf_counter() - start


def first_call(name, imports, call):
    code = "\n".join([SETUP, imports, "start = time.perf_counter()", call, "print(time.perf_counter() - start)"])
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (
            float(subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"CTCKIT_CACHE": cache}))
            for _ in range(2)
        )
    return {"call": name, "s, empty cache": cold, "s, warm cache": warm}
