"""The greedy search of a transducer, against its float64 reference and against torch's own modules."""

import math

import pytest
import torch
from torch.nn import functional

import ctckit
from ctckit.output_layer.options import JOINT_ACTIVATIONS
from ctckit.transducer_search import cpu
from tests.helpers import HALVES
from tests.transducer_search.models import (
    Shape,
    assert_as_the_reference,
    assert_each_step_is_nearly_the_best,
    assert_padded,
    assert_same,
    decoder_of,
    frames_of,
    modules_of,
    reference_steps,
)

RNNT, TDT = Shape(), Shape(layers=2, durations=(0, 1, 2, 4), activation="relu", blank=20)
# No size is a multiple of a vector or a tile, or else the usual ones above would do.
SHAPES = {
    "rnnt": RNNT,
    "tdt": TDT,
    "gru": Shape("gru", 3, embedding=45, units=19, joint=37, classes=50, activation="gelu", blank=7),
    "icefall": Shape("convolution", embedding=24, units=24),
    "wide convolution": Shape("wide convolution", embedding=5, units=18, durations=(2, 1), activation="silu"),
    "peepholes": Shape("peepholes", 2, embedding=7, activation="leaky_relu"),
}
LENGTHS = [9, 0, 14, 1, 6]


def by_torch(modules, shape, frames, max_symbols=10):
    """A plain loop that calls the modules, as a user would write it. Returns each label and its frame."""
    activate = torch.tanh if shape.activation == "tanh" else getattr(functional, shape.activation)
    written, frame = [], 0
    while frame < len(frames):
        embedded = modules.embedding(torch.tensor([shape.blank] + [label for label, _ in written]))
        if "convolution" in shape.predictor:
            padded = functional.pad(embedded.T, (modules.predictor.kernel_size[0] - 1, 0))
            output = modules.predictor(padded).relu()[:, -1]
        else:
            output = modules.predictor(embedded)[0][-1]
        logits = modules.joint(activate(frames[frame] + modules.projection(output)))
        label = int(logits[: shape.classes].argmax())
        move = shape.durations[logits[shape.classes :].argmax()] if shape.durations else 0
        if label != shape.blank:
            written.append((label, frame))
        is_full = sum(at == frame for _, at in written) == max_symbols
        frame += max(move, 1) if label == shape.blank or is_full else move
    return written


@pytest.mark.parametrize("shape", [*SHAPES.values(), Shape("projected", 2)], ids=[*SHAPES, "projected"])
def test_the_reference_does_what_torchs_modules_do(shape):
    modules = modules_of(shape)
    decoder = decoder_of(shape, dtype=torch.float64, modules=modules, max_symbols=3)
    frames = torch.randn(30, shape.joint, dtype=torch.float64)
    written = [(step.label, step.frame) for step in reference_steps(decoder, frames) if step.label != shape.blank]
    assert written == by_torch(modules, shape, frames, max_symbols=3)
    assert len(written) > 5


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_float32_matches_the_reference(on, shape):
    decoder = decoder_of(shape, on.device, max_symbols=3)
    assert assert_as_the_reference(decoder, frames_of(shape, LENGTHS, on.device), LENGTHS) > 5


@pytest.mark.parametrize("name", ["tdt", "gru", "icefall"])
def test_float64_matches_the_reference(on, name):
    decoder = decoder_of(SHAPES[name], on.device, torch.float64, max_symbols=2)
    encoded = frames_of(SHAPES[name], [7, 0, 3], on.device, torch.float64)
    assert assert_as_the_reference(decoder, encoded, [7, 0, 3], tolerance=1e-12) > 2


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", ["tdt", "wide convolution"])
def test_halves_choose_what_float64_finds_nearly_the_best(on, name, dtype):
    decoder = decoder_of(SHAPES[name], on.device, dtype)
    encoded = frames_of(SHAPES[name], LENGTHS, on.device, dtype)
    # On a GPU, each stage's output is rounded to the dtype.
    tolerance = 1e-4 if on.name == "cpu" else 25 * torch.finfo(dtype).eps
    assert assert_each_step_is_nearly_the_best(decoder, encoded, LENGTHS, tolerance) > 10


@pytest.mark.parametrize("shape", [RNNT, TDT], ids=["rnnt", "tdt"])
def test_one_sequence_has_no_batch_axis_and_scores_its_path(on, shape):
    decoder, frames = decoder_of(shape, on.device), frames_of(shape, [25], on.device)[0]
    steps = reference_steps(decoder, frames)
    (found,) = decoder.decode(frames)
    assert list(found.ids) == decoder.tokens(frames).tolist() == [s.label for s in steps if s.label != shape.blank]
    assert found.score == found.acoustic_score == pytest.approx(sum(step.log_probability for step in steps), rel=1e-5)
    assert found.text == decoder.vocabulary.decode(found.ids)
    assert list(found.words) == decoder.vocabulary.words(decoder.tokens(frames))


@pytest.mark.parametrize("shape", [RNNT, TDT], ids=["rnnt", "tdt"])
def test_a_batch_larger_than_all_that_is_in_hand_at_once(on_hardware, shape):
    """That is 128 sequences on the CPU, and 32 tiles of 16 on a GPU."""
    lengths = torch.randint(0, 5, (600,)).tolist()
    decoder, encoded = decoder_of(shape, on_hardware.device), frames_of(shape, lengths, on_hardware.device)
    assert len(lengths) > cpu.network.MOST_SLOTS
    assert_each_step_is_nearly_the_best(decoder, encoded, lengths, 1e-4)


@pytest.mark.parametrize("activation", JOINT_ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_cpus_activations_are_torchs(activation, dtype):
    """With one value a frame, and logits (-100, 0, a - 20), the second class's confidence tells the activation a."""
    modules = modules_of(Shape(joint=1, classes=3)).to(dtype)
    with torch.no_grad():
        modules.projection.weight.zero_(), modules.projection.bias.zero_()
        modules.joint.weight.copy_(torch.tensor([[0.0], [0.0], [1.0]]))
        modules.joint.bias.copy_(torch.tensor([-100.0, 0.0, 0.0]))
    decoder = decoder_of(Shape(classes=3, activation=activation), dtype=dtype, modules=modules, max_symbols=1)
    values = torch.cat([torch.linspace(-14, 14, 1001), torch.tensor([-1e30, -1e-9, 0.0, 1e30])]).to(dtype)
    activate = torch.tanh if activation == "tanh" else getattr(functional, activation)
    wanted = activate(values.double()).abs().sigmoid()
    torch.testing.assert_close(
        decoder.tokens(values[:, None]).confidences.double(), wanted, atol=4 * torch.finfo(dtype).eps, rtol=0
    )


@pytest.mark.parametrize("shape", [RNNT, TDT._replace(durations=(0, 3))], ids=["rnnt", "tdt"])
def test_a_model_that_never_writes_the_blank_ends(on, shape):
    modules = modules_of(shape, blank_bias=-100)
    with torch.no_grad():
        modules.joint.bias[shape.classes + 1 :] = -100  # nor any duration but 0
    decoder = decoder_of(shape, on.device, modules=modules, max_symbols=3)
    tokens = decoder.tokens(frames_of(shape, [4, 2], on.device), [4, 2])
    assert tokens.unpadded(tokens.starts) == [[0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3], [0, 0, 0, 1, 1, 1]]


def test_ties_go_to_the_lowest_class_and_duration(on):
    modules = modules_of(TDT)
    with torch.no_grad():
        modules.joint.weight.zero_(), modules.joint.bias.zero_()
        modules.joint.bias[[4, 5, 19, 23, 24]] = 1
    tokens = decoder_of(TDT, on.device, modules=modules).tokens(frames_of(TDT, [5, 5], on.device))
    assert tokens.tolist() == [[4] * 3] * 2 and tokens.unpadded(tokens.ends) == [[2, 4, 6]] * 2
    assert tokens.confidences[0, 0].item() == pytest.approx(math.e / (3 * math.e + 18))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_frame_fails_its_own_sequence_alone(on, bad):
    shape = TDT._replace(durations=(0, 1))
    decoder, encoded = decoder_of(shape, on.device), frames_of(shape, [6, 6, 6], on.device)
    sound = decoder.tokens(encoded)
    encoded[1, 4] = bad
    tokens = decoder.tokens(encoded)
    assert tokens.lengths[1] == -1
    assert torch.equal(tokens.ids[::2], sound.ids[::2]) and torch.equal(tokens.confidences[::2], sound.confidences[::2])
    assert_padded(tokens)
    with pytest.raises(ValueError, match=r"sequence 1 of encoded .* NaN"):
        decoder.decode(encoded)


def test_weights_of_nan_end_the_search(on):
    modules = modules_of(RNNT)
    with torch.no_grad():
        modules.predictor.weight_hh_l0[3, 3] = math.nan
    assert decoder_of(RNNT, on.device, modules=modules).tokens(frames_of(RNNT, [3, 3], on.device)).lengths.tolist() == [
        -1,
        -1,
    ]


def test_values_beyond_float16s_range_are_searched_all_the_same(on):
    modules = modules_of(TDT, blank_bias=0)
    with torch.no_grad():
        modules.joint.weight /= 1e5
    encoded = frames_of(TDT, [5, 4], on.device)
    encoded[0] *= 1e5
    assert assert_as_the_reference(decoder_of(TDT, on.device, modules=modules), encoded, [5, 4]) > 0


def test_a_length_out_of_range_on_the_gpu_marks_its_sequence(on_gpu):
    decoder, encoded = decoder_of(TDT, on_gpu.device), frames_of(TDT, [5, 5, 5], on_gpu.device)
    tokens = decoder.tokens(encoded, on_gpu.put([6, 5, -1]))
    assert tokens.lengths[::2].tolist() == [-1, -1]
    assert tokens.tolist()[1] == decoder.tokens(encoded).tolist()[1]
    assert_padded(tokens)


def test_any_strides_and_any_form_of_a_batch(on):
    decoder, encoded = decoder_of(TDT, on.device), frames_of(TDT, LENGTHS, on.device)
    wanted = decoder.tokens(encoded, LENGTHS)
    assert_same(
        decoder.tokens(encoded.transpose(0, 1).contiguous().transpose(0, 1), on.put(LENGTHS, torch.int32)), wanted
    )
    assert_same(decoder.tokens(encoded.mT.contiguous().mT.double().requires_grad_(), LENGTHS), wanted)
    assert_same(decoder.tokens([row[:length] for row, length in zip(encoded, LENGTHS, strict=True)]), wanted)


def test_no_frames_and_no_sequences(on):
    decoder = decoder_of(TDT, on.device)
    assert decoder.tokens(torch.zeros(2, 0, TDT.joint, device=on.device)).tolist() == [[], []]
    assert decoder.decode(torch.zeros(0, 5, TDT.joint, device=on.device)) == decoder.decode([]) == []
    assert decoder.decode(torch.zeros(0, TDT.joint, device=on.device))[0].text == ""


def test_the_cpus_bits_depend_on_neither_threads_nor_neighbours(threads):
    shape = Shape(layers=2, embedding=70, units=150, joint=130, classes=700)  # enough work for several threads
    lengths = [40, 25, 3, 33, 40, 17, 8]
    decoder, encoded = decoder_of(shape), frames_of(shape, lengths)
    threads(1)
    wanted = decoder.tokens(encoded, lengths)
    for count in (2, 5):
        threads(count)
        assert_same(decoder.tokens(encoded, lengths), wanted)
    assert torch.equal(decoder.tokens(encoded[3], lengths[3]).confidences, wanted.confidences[3])


def test_the_weights_are_read_at_each_call(on):
    modules = modules_of(RNNT)
    decoder, encoded = decoder_of(RNNT, on.device, modules=modules), frames_of(RNNT, [6, 4], on.device)
    before = decoder.tokens(encoded, [6, 4]).tolist()
    modules.load_state_dict(modules_of(RNNT).state_dict())
    modules.joint.weight = torch.nn.Parameter(-modules.joint.weight.T.contiguous().T)
    assert decoder.tokens(encoded, [6, 4]).tolist() != before
    assert_as_the_reference(decoder, encoded, [6, 4])


def test_no_projection_no_biases_and_a_start_label_of_its_own(on):
    embedding, predictor = torch.nn.Embedding(8, 16), torch.nn.LSTM(16, 32, bias=False)
    modules = {"embedding": embedding, "predictor": predictor, "joint": torch.nn.Linear(32, 7, bias=False)}
    torch.nn.ModuleDict(modules).to(on.device)
    decoder = ctckit.TransducerDecoder("_abcdef", **modules, start=7, max_symbols=2)
    assert assert_as_the_reference(decoder, on.put(torch.randn(2, 6, 32)), [6, 5]) > 5
