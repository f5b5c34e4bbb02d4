"""The plan of a transducer's greedy search, and the checks before it."""

import numpy as np

from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, Integers, View, real_dtype
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device, uploaded_at
from ctckit.runtime.interruption import interruptibly
from ctckit.runtime.plan import plan_for
from ctckit.runtime.sizes import Job
from ctckit.runtime.steps import Output, Steps
from ctckit.transducer_search import cpu, cuda
from ctckit.transducer_search.cuda import division
from ctckit.transducer_search.cuda.division import Division
from ctckit.transducer_search.network import PROGRESS, Found, Network, Rules, State, Weights

_MOST_UNINTERRUPTED_WORK = 1 << 37  # multiplications, if every frame had a label; about a second
_READING_THE_WEIGHTS = 8  # takes as long as multiplying them for so many sequences


def _outputs(job: Job, network: Network) -> dict[str, Output]:
    """Returns the shapes and types of the fields of `Found` and of its `State`."""
    sequences = job["sequences"]
    real = real_dtype(network.dtype)
    labels = sequences, job["capacity"]
    return {
        "ids": Output(labels, "int64"),
        "counts": Output((sequences,), "int64"),
        "starts": Output(labels, "int64"),
        "ends": Output(labels, "int64"),
        "confidences": Output(labels, real),
        "scores": Output((sequences,), "float64"),
        "progress": Output((sequences, PROGRESS.itemsize // 8), "int64"),
        "recent": Output((sequences, network.context), "int32"),
        "cells": Output((sequences, network.layers, 2, network.units), real),
    }


def _build(steps: Steps, job: Job, gpu: Gpu | None, network: Network, divided: Division | None) -> None:
    job = steps.placed(job, "lengths", "durations", "layers") | steps.allocate(_outputs(job, network))
    if gpu is None:
        cpu.search(steps, job, network)
    else:
        cuda.search(steps, gpu, job, network, divided)


def _check_state(device: Device, state: State, outputs: dict[str, Output]) -> None:
    """Checks that an earlier search's state is of the kind that this one would leave."""
    for name, array in state._asdict().items():
        if (tuple(array.shape), device.dtype(array)) != outputs[name]:
            raise ValueError("the predictor has changed its size or its dtype since the stream began")


def network_job(
    device: Device, weights: Weights, encoded: View, integers: dict[str, Array | None]
) -> tuple[dict[str, int], bytes]:
    """Returns the fields that say where the frames, the weights and `integers` are, and the uploads for each run."""
    job = {"encoded": encoded.address, "frame_stride": encoded.strides[0], "sequence_stride": encoded.strides[1]}
    for name in ("embedding", "projection", "projection_bias", "joint", "joint_bias"):
        job[name] = device.address(getattr(weights, name))
    uploads = device.place(job, integers)
    uploads += bytes(-len(uploads) % 8)  # so that the table of the layers' addresses is aligned
    job["layers"] = uploaded_at(len(uploads))
    addresses = [list(map(device.address, layer)) for layer in weights.layers]
    uploads += np.array(addresses, np.int64).tobytes()
    return job, uploads


def search(
    device: Device,
    network: Network,
    weights: Weights,
    rules: Rules,
    encoded: Array,
    lengths: Integers,
    state: State | None = None,
) -> Found:
    """Searches `(B, T, J)` frames of the network's dtype, from the start or from an earlier search's state."""
    view = checks.scores_view("encoded", encoded, device, batch_first=True)
    frames, sequences, _ = view.shape
    capacity = frames * rules.max_symbols if rules.most_steps is None else rules.most_steps
    if capacity > checks.LARGEST_AXIS:
        raise ValueError(f"{frames} frames times max_symbols={rules.max_symbols} is over {checks.LARGEST_AXIS}")

    integers = {
        "lengths": checks.sequence_lengths("lengths", lengths, sequences, frames, checks.trusted(device)),
        "durations": np.array(network.durations or [0], np.int64),
    }
    job, uploads = network_job(device, weights, view, integers)
    job |= {"frames": frames, "sequences": sequences, "capacity": capacity}
    job |= {"blank": rules.blank, "start": rules.start, "max_symbols": rules.max_symbols}
    job["keeps_blanks"] = rules.most_steps is not None
    if state is not None:
        _check_state(device, state, _outputs(job, network))
    for name in State._fields:
        job[f"given_{name}"] = 0 if state is None else device.address(getattr(state, name))

    gpu = device.usable_gpu()
    divided = None if gpu is None else division.choose(gpu, network, sequences)
    plan = plan_for(device, _build, network, divided)

    def run(stop: int) -> Found:
        results = plan.run(job | {"stop": stop}, uploads)
        left_behind = State(*[results.pop(name) for name in State._fields])
        return Found(**results, state=left_behind)

    work = (sequences + _READING_THE_WEIGHTS) * frames * network.weight_count
    if device.is_host and work > _MOST_UNINTERRUPTED_WORK:
        return interruptibly(run)
    return run(stop=0)
