"""What the recurrent layers' main tables leave out: resets, ONNX Runtime, large layers' floors, and compiling."""

import importlib.util
import io
import os
import subprocess
import sys
import tempfile
import warnings

import torch

from benchmarks import models, timing

# T, B, H. Resets weigh most where the layer is narrow.
WITH_RESETS = ("GRU", 256, 1024, 64), ("GRU", 64, 128, 256), ("LSTM", 128, 512, 128), ("LSTM", 256, 32, 512)
LARGE = "deepspeech", "word-lm", "projected", "basecaller", "wide-basecaller"
# In a new process with an empty cache. Prints each wait of over 0.2 s.
VARYING_BATCHES = """
import time, torch, ctckit
layer = ctckit.nn.LSTM(80, 512, 2, bidirectional=True).cuda()
x = torch.randn(50, 4, 30, device="cuda", requires_grad=True)
(x @ x.mT).sum().backward()
ctckit.ctc_loss(x, [[1]] * 4).backward()
for size in (32, *range(1, 200, 3)):
    start = time.perf_counter()
    layer(torch.randn(100, size, 80, device="cuda"))[0].sum().backward()
    torch.cuda.synchronize()
    if time.perf_counter() - start > 0.2:
        print(time.perf_counter() - start)
"""


def tables(device):
    yield "Training with 1% of steps reset, in ms", (resets(*shape, device) for shape in WITH_RESETS)
    if device.type == "cuda":
        for dtype in (torch.float16, torch.bfloat16):
            yield f"Large layers, {dtype}", (large(name, device, dtype) for name in LARGE)
        yield "Waits for the compiler, over batch sizes from 1 to 200", waits()
    elif importlib.util.find_spec("onnxruntime"):
        names = [name for name, model in models.MODELS.items() if not model.projection]
        names = [name for name in names if name not in models.TOO_LARGE_FOR_A_CPU]
        yield "Inference against ONNX Runtime, float32", (against_onnx_runtime(name, device) for name in names)


def cut_and_padded(module, x, begins):
    """What torch allows: each episode as a sequence of its own."""
    steps, sequences, size = x.shape
    is_first = begins.T.clone()
    is_first[:, 0] = True
    episode = is_first.flatten().cumsum(0) - 1
    starts = is_first.flatten().nonzero()[:, 0]
    step = torch.arange(steps * sequences, device=x.device) - starts[episode]
    padded = x.new_zeros(steps, len(starts), size).index_put((step, episode), x.transpose(0, 1).flatten(0, 1))
    return module(padded)[0][step, episode].view(sequences, steps, -1).transpose(0, 1)


def resets(kind, steps, sequences, units, device):
    ours, theirs, x, _ = models.routes(models.Model(steps, sequences, units, units, kind=kind), device, torch.float32)
    begins = torch.rand(steps, sequences, device=device) < 0.01
    error = timing.relative_error(ours(x, resets=begins)[0].detach(), cut_and_padded(theirs, x, begins).detach())
    timing.require(error < 3e-3, f"the output is off by {error:.1e}")

    def training(module, output):
        return lambda: torch.autograd.grad(output().sum(), [x, *module.parameters()])

    with_resets = training(ours, lambda: ours(x, resets=begins)[0])
    without = training(ours, lambda: ours(x)[0])
    in_torch = training(theirs, lambda: cut_and_padded(theirs, x, begins))
    # Two at a time. On a slow host, the same call takes up to a fifth longer if its turn follows torch's.
    own, plain = timing.wall_times([with_resets, without], device, 0.3, 5)
    beside_peer, peer = timing.wall_times([with_resets, in_torch], device, 0.3, 5)
    return {
        "shape": f"{kind} {steps, sequences, units}",
        "with resets": own / 1e3,
        "without": plain / 1e3,
        "torch, cut and padded": peer / 1e3,
        "% more": 100 * (own / plain - 1),
        "torch ×": peer / beside_peer,
    }


def against_onnx_runtime(name, device):
    """Its threads are kept from spinning, as they would slow our turns."""
    import onnxruntime

    ours, theirs, x, _ = models.routes(models.MODELS[name], device, torch.float32)
    ours = ours.requires_grad_(False)
    x = x.detach()
    exported = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(theirs, (x,), exported, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(exported.getvalue(), options)
    given = {"x": x.numpy()}
    error = timing.relative_error(ours(x)[0], torch.tensor(session.run(None, given)[0]))
    timing.require(error < 1e-5, f"{name} is off by {error:.1e}")
    own, peer = timing.wall_times([lambda: ours(x), lambda: session.run(None, given)], device, 0.6, 5)
    return {"shape": name, "µs": own, "ONNX Runtime µs": peer, "ONNX Runtime ×": peer / own}


def large(name, device, dtype):
    """The floor of inference is its products at the rate of a large one, or a microsecond for each dependent step."""
    model = models.MODELS[name]
    row = models.layers(name, model, device, models.GPU_MODES[str(dtype).removeprefix("torch.")])
    square = torch.randn(8192, 8192, device=device, dtype=dtype)
    (square_time,) = timing.wall_times([lambda: square @ square], device, 0.02)
    weights = sum(each.numel() for each in models.routes(model, "meta", dtype)[1].parameters())
    products = square_time * model.steps * model.sequences * weights / len(square) ** 3
    return row | {"inference over its floor": row["inference µs"] / max(products, model.steps * model.layers)}


def waits():
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", VARYING_BATCHES]
        variables = os.environ | {"CTCKIT_CACHE": cache}
        seconds = [*map(float, subprocess.run(command, env=variables, capture_output=True, check=True).stdout.split())]
    yield {"layer": "LSTM(80, 512, 2, bidirectional=True)", "waits": str(len(seconds)), "seconds in all": sum(seconds)}
