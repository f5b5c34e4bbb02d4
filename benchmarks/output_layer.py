"""The losses that hold their output layer, with all their gradients: in bfloat16 on a GPU, and float32 on the CPU.

"Products" is our time over that of the one product that every node needs, at the rate of a large product in the same
run. Memory is the peak beyond the inputs and their gradients.
"""

import functools

import torch
from torch import nn
from torch.nn import functional

import ctckit
from benchmarks import parakeet, timing, transducer_search
from benchmarks.transducer import torchaudio_loss

JOINTS = (32, 188, 45, 1025, 640), (16, 188, 60, 8193, 640), (32, 400, 80, 500, 512)  # B, T, U, C, J
HEADS = [(400, 32, 9812, 120, 1024), (80, 256, 18385, 25, 120)]  # T, B, C, L, J
HEADS += [(750, 16, 32000, 90, 1024), (250, 32, 151000, 60, 1280)]


def tables(device):
    yield "Joint transducer loss of the real Parakeet", real(device)
    if device.type == "cuda":
        yield "Joint transducer loss, untrained", (untrained(shape, device) for shape in JOINTS)
        yield "Linear CTC loss", (head(shape, device) for shape in HEADS)
        yield "A training step of Parakeet TDT, with random weights", training_step(device)


def dtype_on(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float32


@functools.cache
def multiplications_a_microsecond(device):
    size, repeats = (8192, 4) if device.type == "cuda" else (2048, 1)
    square = torch.randn(size, size, device=device, dtype=dtype_on(device))
    return repeats * size**3 / timing.wall_times([lambda: [square @ square for _ in range(repeats)]], device)[0]


def leaves_of(shapes, device):
    """The last two are a weight, scaled so that logits are about 1, and its bias."""
    values = [torch.randn(shape, device=device) for shape in shapes]
    values[-2] /= shapes[-2][1] ** 0.5
    return [each.to(dtype_on(device)).requires_grad_() for each in values]


def with_gradients(loss, leaves, *arguments, **options):
    return lambda: torch.autograd.grad(loss(*leaves, *arguments, **options), leaves)


def megabytes(route, leaves):
    return timing.peak_megabytes(route) - sum(each.nbytes for each in leaves) / 2**20


def largest_error(found, wanted):
    return max(timing.relative_error(own, other.double()) for own, other in zip(found, wanted, strict=True))


def by_logits(encoder, predictor, weight, bias, *labelling, activation="tanh", durations=None, **options):
    """One sequence at a time, in float64."""
    losses = []
    classes = len(weight) - len(durations or ())
    for frames, columns, *own in zip(encoder, predictor, *labelling, strict=True):
        hidden = getattr(torch, activation)(frames[: own[1], None].double() + columns[: own[2] + 1].double())
        logits = functional.linear(hidden[None], weight.double(), bias.double())
        timed = {"duration_logits": logits[..., classes:], "durations": durations} if durations else {}
        losses.append(ctckit.transducer_loss(logits[..., :classes], own[0][: own[2]], **timed, **options))
    return torch.stack(losses).mean()


def joint_row(leaves, labelling, device, **options):
    first = [each[:1].detach().requires_grad_() for each in leaves[:2]] + leaves[2:]
    routes = [
        with_gradients(loss, first, *[each[:1] for each in labelling], **options)
        for loss in (ctckit.joint_transducer_loss, by_logits)
    ]
    error = largest_error(*[route() for route in routes])
    timing.require(error < (5e-2 if device.type == "cuda" else 1e-4), f"the gradient is off by {error:.1e}")

    ours = functools.partial(with_gradients, ctckit.joint_transducer_loss, leaves, *labelling, **options)
    plain, dropping = timing.wall_times([ours(), ours(dropout=0.2)], device, 0.3)
    nodes = int((labelling[1] * (labelling[2] + 1)).sum())
    product = nodes * leaves[2].numel() / multiplications_a_microsecond(device)
    row = {"ms": plain / 1e3, "products": plain / product, "% more with dropout": 100 * (dropping / plain - 1)}
    return row | {"error": error} | ({"MB": megabytes(ours(), leaves)} if device.type == "cuda" else {})


def real_batch(device):
    """The longest utterances, with the model's own reading as their targets but for one label in twelve."""
    model = transducer_search.tdt()
    size = 32 if device.type == "cuda" else 4
    frames = (sorted(parakeet.frames(), key=len, reverse=True)[:16] * 2)[:size]
    labels = [torch.tensor(row) for row in model.decoder().tokens(frames).tolist()]
    for row in labels:
        row[11::12] = row[11::12] // 2 + 300
    targets = nn.utils.rnn.pad_sequence(labels, batch_first=True)
    modules = model.modules
    embedded = modules.embedding(functional.pad(targets, (1, 0), value=model.blank))
    predicted = modules.projection(modules.predictor(embedded.transpose(0, 1))[0]).transpose(0, 1).contiguous()
    inputs = nn.utils.rnn.pad_sequence(frames, batch_first=True), predicted, *modules.joint.parameters()
    leaves = [each.detach().to(device, dtype_on(device)).requires_grad_() for each in inputs]
    labelling = targets.to(device), torch.tensor([*map(len, frames)]), torch.tensor([*map(len, labels)])
    return leaves, labelling, {"blank": model.blank, "activation": "relu", "durations": model.durations}


def real(device):
    leaves, labelling, options = real_batch(device)
    yield {"lengths": "on the host"} | joint_row(leaves, labelling, device, **options)
    if device.type == "cuda":
        yield {"lengths": "on the GPU"} | joint_row(leaves, [each.to(device) for each in labelling], device, **options)


def untrained_batch(shape, device):
    sequences, frames, labels, classes, units = shape
    shapes = (sequences, frames, units), (sequences, labels + 1, units), (classes, units), (classes,)
    lengths = [torch.full((sequences,), size) for size in (frames, labels)]
    return leaves_of(shapes, device), (torch.randint(1, classes, (sequences, labels), device=device), *lengths)


def untrained(shape, device):
    leaves, labelling = untrained_batch(shape, device)
    row = {"B, T, U, C, J": str(shape)} | joint_row(leaves, labelling, device)
    for_torchaudio = [each.to(device, torch.int32) for each in labelling]

    def usual(encoder, predictor, weight, bias):
        logits = functional.linear((encoder[:, :, None] + predictor[:, None]).tanh(), weight, bias)
        return torchaudio_loss(logits.float(), *for_torchaudio)  # it takes no bfloat16

    peer = with_gradients(usual, leaves)
    return row | {
        "torchaudio ×": timing.wall_times([peer], device)[0] / 1e3 / row["ms"],
        "its MB": megabytes(peer, leaves),
    }


def head_batch(shape, device):
    frames, sequences, classes, labels, units = shape
    targets = torch.randint(1, classes, (sequences, labels), device=device)
    leaves = leaves_of([(frames, sequences, units), (classes, units), (classes,)], device)
    return leaves, (targets, torch.full((sequences,), frames), torch.full((sequences,), labels))


def head(shape, device):
    leaves, labelling = head_batch(shape, device)

    def by_torch(*layer):
        return functional.ctc_loss(functional.linear(*layer).log_softmax(-1, dtype=torch.float32), *labelling)

    ours = with_gradients(ctckit.linear_ctc_loss, leaves, *labelling)
    peer = with_gradients(by_torch, leaves)
    unfused = with_gradients(lambda *layer: ctckit.ctc_loss(functional.linear(*layer), *labelling), leaves)
    difference = largest_error(ours(), unfused())
    timing.require(difference < 1e-2, f"{shape} differs by {difference:.1e}")
    own, peers, of_logits = timing.wall_times([ours, peer, unfused], device, 0.3)
    product = shape[0] * shape[1] * leaves[1].numel() / multiplications_a_microsecond(device)
    row = {"T, B, C, L, J": str(shape), "ms": own / 1e3, "products": own / product, "torch ms": peers / 1e3}
    row |= {"torch ×": peers / own, "ctc_loss ms": of_logits / 1e3, "MB": megabytes(ours, leaves)}
    return row | {"ctc_loss MB": megabytes(unfused, leaves), "torch MB": megabytes(peer, leaves)}


def training_step(device):
    """16 utterances of 15 s with 60 labels each, under autocast."""
    import transformers

    with device:
        config = transformers.ParakeetTDTConfig(encoder_config={"num_mel_bins": 128, "layerdrop": 0})
        model = ctckit.accelerate(transformers.ParakeetForTDT(config)).train()
        features = {"input_features": torch.randn(16, 1504, 128), "attention_mask": torch.ones(16, 1504).long()}
        labels = torch.randint(3, config.blank_token_id, (16, 60))
    starts = functional.pad(labels, (1, 0), value=config.blank_token_id)

    def step(loss):
        with torch.autocast(device.type, torch.bfloat16):
            value = loss()
        value.backward()
        model.zero_grad()

    whole = functools.partial(step, lambda: model(**features, decoder_input_ids=starts, labels=labels).loss)
    encoder = functools.partial(step, lambda: model.get_audio_features(**features).pooler_output.sum())
    own, least = timing.wall_times([whole, encoder], device, 4, rounds=10)
    row = {"ms": own / 1e3, "the encoder alone": least / 1e3, "% more": 100 * (own / least - 1)}
    yield row | {"MB": timing.peak_megabytes(whole), "the encoder's MB": timing.peak_megabytes(encoder)}
