"""The loss against brute force, closed forms, recorded vectors and the float64 reference."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from ctckit import ctc_loss, ctc_loss_and_grad, ctc_posteriors
from ctckit.loss import cpu, cuda, reference
from ctckit.nn import CTCLoss
from ctckit.runtime.plan import plan_for
from tests.helpers import FLOATS, array, assert_recorded, each_vector, load_vector, relative_error, same_bits
from tests.loss.cases import Case, ragged

GRADIENT_ERROR = {torch.float16: 6e-4, torch.bfloat16: 5e-3, torch.float32: 2e-6, torch.float64: 1e-11}


def assert_exact(on, case, **options):
    losses, gradient = ctc_loss_and_grad(*case.on(on), **options)
    want_losses, want_gradient = case.exact(**options)
    dtype = case.logits.dtype
    assert (losses.dtype, gradient.dtype) == (torch.promote_types(dtype, torch.float32), dtype)
    tolerance = 1e-12 if dtype == torch.float64 else 1e-6
    assert_allclose(array(losses), want_losses, rtol=tolerance, atol=tolerance)
    assert relative_error(gradient, want_gradient) < GRADIENT_ERROR[dtype]
    assert not array(gradient)[np.isnan(array(case.logits))].any()
    assert same_bits(ctc_loss(*case.on(on), reduction="none", **options), losses)


@pytest.mark.parametrize("merge_repeated", [True, False])
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("blank, penalty", [(0, 0), (1, 0), (2, 0), (0, 0.4), (2, -0.3)])
def test_against_the_sum_over_all_paths(on, blank, penalty, normalize, merge_repeated):
    logits = np.random.default_rng(blank).standard_normal((5, 3))
    scores = np.exp(logits) / (np.exp(logits).sum(1, keepdims=True) if normalize else 1)
    occupancies = {}
    for path in itertools.product(range(3), repeat=5):
        merged = [label for label, _ in itertools.groupby(path)] if merge_repeated else path
        target = tuple(label for label in merged if label != blank)
        starts = [t for t in range(5) if path[t] != blank and not (merge_repeated and t and path[t] == path[t - 1])]
        weight = scores[range(5), path].prod() * math.exp(penalty * sum(5 // 2 - t for t in starts))
        occupancies.setdefault(target, np.zeros((5, 3)))[range(5), path] += weight
    totals = np.array([occupancy[0].sum() for occupancy in occupancies.values()])
    posteriors = np.stack(list(occupancies.values()), 1) / totals[:, None]
    want_gradient = normalize * scores[:, None] - posteriors

    options = {"blank": blank, "normalize": normalize, "merge_repeated": merge_repeated, "delay_penalty": penalty}
    batch = on.put(logits)[:, None].expand(5, len(totals), 3)
    losses, gradient = ctc_loss_and_grad(batch, list(occupancies), **options)
    assert_allclose(array(losses), -np.log(totals), atol=1e-13)
    assert_allclose(array(gradient), want_gradient, atol=1e-13)
    assert_allclose(array(ctc_posteriors(batch, list(occupancies), **options)), posteriors, atol=1e-13)
    for index, target in enumerate(occupancies):
        loss, gradient = reference.loss_and_gradient(logits, target, **options)
        assert loss == pytest.approx(-np.log(totals[index]))
        assert_allclose(gradient, want_gradient[:, index], atol=1e-13)


@pytest.mark.parametrize("penalty", [0.01, -0.02])
def test_a_delay_penalty_over_strips_windows_and_segments(on, tune, penalty):
    case = ragged(420, 3, 9, 150)
    assert_exact(on, case, delay_penalty=penalty)
    tune(cuda, "LATTICE_BYTES", 1 << 16)
    tune(cpu, "WHOLE_LATTICE_BYTES", 0)
    assert_exact(on, case, delay_penalty=penalty)


def test_a_delay_penalty_reaches_the_operators_and_needs_no_plan_of_its_own(on):
    logits, *labelling = (case := ragged(9, 2, 4, 3, torch.float64)).on(on)
    for penalty in (0.1, 0.2):
        plans, loss = plan_for.cache_info().misses, CTCLoss(reduction="sum", delay_penalty=penalty)
        want = case.exact(delay_penalty=penalty)[1]
        assert_allclose(array(torch.func.grad(loss)(logits, *labelling)), want, atol=1e-12)
        both = functools.partial(ctc_loss_and_grad, delay_penalty=penalty)
        assert_allclose(array(torch.func.functionalize(both)(logits, *labelling)[1]), want, atol=1e-12)
    assert plan_for.cache_info().misses == plans
    for penalty, message in ((math.nan, "must be finite"), (1e8, "times 9 frames and 3 labels")):
        with pytest.raises(ValueError, match=f"delay_penalty.*{message}"):
            ctc_loss(logits, *labelling, delay_penalty=penalty)


@each_vector("torch_ctc_loss")
def test_recorded_from_torch(on, case):
    log_probs = on.put(case["in_log_probs"], grad=True)
    arguments = [on.put(case[f"in_{name}"]) for name in ("targets", "input_lengths", "target_lengths")]
    normalize = case["name"] != "unnormalised"
    loss = ctc_loss(log_probs, *arguments, **case["attrs"], normalize=normalize)
    loss.backward(on.put(case["in_dloss"]))
    assert_recorded(loss, case, "out_loss")
    want = np.nan_to_num(case["grad_log_probs"])  # torch gives an impossible target NaN, and we give it 0
    if not normalize:  # torch adds exp(log_probs) to the true gradient
        want -= (want != 0) * np.exp(case["in_log_probs"]) * case["in_dloss"][:, None]
    assert_recorded(log_probs.grad, case, "grad_log_probs", want)


@pytest.mark.parametrize(
    "name, scores, arguments",
    [
        ("torch_ctc_loss_minus_inf", "log_probs", ["targets", "input_lengths", "target_lengths"]),
        ("mxnet_ctc_loss_confident", "data", ["label"]),
        ("warpctc_loss_underflow", "acts", ["labels", "act_lens", "label_lens"]),
    ],
)
def test_cases_that_other_tools_get_wrong(on, name, scores, arguments):
    case = load_vector(f"quirks/{name}.npz")
    losses, gradient = ctc_loss_and_grad(on.put(case[f"in_{scores}"]), *[case[f"in_{key}"] for key in arguments])
    assert_recorded(losses, case, "exact_out_loss")
    assert_recorded(gradient * on.put(case["in_dloss"])[:, None], case, f"exact_grad_{scores}")


@pytest.mark.parametrize(
    "frames, classes, labels",
    [
        (1, 2, 1),
        (9, 3, 0),
        (32, 5, 15),  # one vector or warp, and whole chunks of frames
        (70, 32, 31),  # 32 pairs fill a warp; emissions by class
        (71, 33, 32),  # 33 need two; the next way of reading a row
        (45, 129, 16),  # emissions by label
        (20, 1025, 7),  # several tiles of classes
        (200, 9, 128),  # two blocks
        (480, 30, 300),  # three
    ],
)
def test_sizes_on_both_sides_of_each_threshold(on, frames, classes, labels):
    blank = frames % classes
    assert_exact(on, ragged(frames, 3, classes, labels, blank=blank), blank=blank)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("merge_repeated", [True, False])
def test_every_dtype(on, dtype, merge_repeated):
    assert_exact(on, ragged(190, 2, 21, 140, dtype), merge_repeated=merge_repeated)


@pytest.mark.parametrize("seed", range(25))
def test_random_problems(on, seed):
    rng = np.random.default_rng(seed)
    frames, classes = int(rng.integers(1, 90)), int(rng.integers(2, 33))
    blank = int(rng.integers(classes))
    case = ragged(frames, 4, classes, int(rng.integers(frames)), blank=blank, seed=seed, scale=rng.choice([1, 5]))
    assert_exact(on, case, blank=blank, normalize=bool(seed % 3))


def test_many_sequences_share_multiprocessors(on_gpu, tune):
    tune(on_gpu.gpu, "multiprocessors", 1)  # blocks of eight warps
    assert_exact(on_gpu, ragged(640, 2, 20, 500))


@pytest.mark.parametrize("frames, labels", [(3, 1), (57, 20), (260, 150)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_checkpoints_past_the_memory_budget(on, tune, frames, labels, dtype):
    case = ragged(frames, 4, 12, labels, dtype)
    whole = ctc_loss_and_grad(*case.on(on))
    for module, name in ((cuda, "LATTICE_BYTES"), (cpu, "WHOLE_LATTICE_BYTES"), (cpu, "SEGMENT_BYTES")):
        tune(module, name, 1)
    assert_exact(on, case)
    assert all(map(same_bits, ctc_loss_and_grad(*case.on(on)), whole))


def test_long_input_stays_close_to_float64(on_hardware):
    case = ragged(8000, 1, 30, 1200)
    gradient = ctc_loss_and_grad(*case.on(on_hardware))[1]
    want = case.exact()[1]
    assert relative_error(gradient, want) < 5e-6
    assert np.abs(array(gradient) - want).max() < 1e-5


def test_real_emissions(on_hardware, real_data):
    with np.load(real_data("speech/wav2vec2-emissions.npz")) as file:
        lengths, vocabulary, texts = file["lengths"], list(file["vocab"]), file["references"]
        utterances = torch.from_numpy(file["logits"]).float().split(lengths.tolist())
    labels = [torch.tensor([vocabulary.index(letter) for letter in text.replace(" ", "|")]) for text in texts]
    pad = torch.nn.utils.rnn.pad_sequence
    case = Case(pad(utterances), pad(labels, True).numpy(), lengths, np.array([len(row) for row in labels]))
    losses, gradient = ctc_loss_and_grad(*case.on(on_hardware))
    want_losses, want_gradient = case.exact()
    assert_allclose(array(losses), want_losses, rtol=1e-6, atol=1e-5)
    assert np.abs(array(gradient) - want_gradient).max() < 1e-5


@pytest.mark.parametrize("dtype", FLOATS)
def test_true_gradient_in_closed_form(on, dtype):
    uniform = on.put(torch.zeros(2, 1, 3), dtype)
    tolerance = GRADIENT_ERROR[dtype]
    loss, for_logits = ctc_loss_and_grad(uniform, [[1]])
    assert loss.item() == pytest.approx(math.log(3))
    assert_allclose(array(for_logits[:, 0]), [[0, -1 / 3, 1 / 3]] * 2, atol=tolerance)
    for_log_probs = ctc_loss_and_grad(uniform, [[1]], normalize=False)[1]
    assert_allclose(array(for_log_probs[:, 0]), [[-1 / 3, -2 / 3, 0]] * 2, atol=tolerance)


@pytest.mark.parametrize("mask", [-math.inf, -3e38, -1e9, -1e4])
def test_masked_classes(on, mask):
    loss, gradient = ctc_loss_and_grad(on.put([[0, 0, mask]] * 2), [1])
    assert loss.item() == pytest.approx(math.log(4 / 3))
    assert_allclose(array(gradient[:, :2]), [[1 / 6, -1 / 6]] * 2, atol=1e-6)
    assert not gradient[:, 2].any()


def test_masked_blank_has_no_gradient(on):
    case = ragged(40, 2, 9, 6, seed=3)
    case.logits[::2, :, 0] -= math.inf
    assert_exact(on, case)
    assert not ctc_loss_and_grad(*case.on(on))[1][::2, :, 0].any()


@pytest.mark.parametrize("blocked", [[0, -math.inf, 0], [0, -3e38, 0], [-math.inf] * 3])
def test_target_that_every_path_misses(on, blocked):
    loss, gradient = ctc_loss_and_grad(on.put([blocked] * 70), [1, 2])
    assert loss.item() == math.inf and not gradient.any()


def test_huge_scores_and_losses(on):
    loss, gradient = ctc_loss_and_grad(on.put([[3e38, 3e38, 0]] * 2), [1])
    assert loss.item() == pytest.approx(math.log(4 / 3)) and gradient.isfinite().all()
    loss, gradient = ctc_loss_and_grad(on.put([[-2.5e6, 0]] * 70), [])
    assert loss.item() == pytest.approx(70 * 2.5e6) and gradient.tolist() == [[-1, 1]] * 70
    assert ctc_loss(on.put([[-2.5e6, 0]] * 3000), []).item() == math.inf  # past the largest finite loss


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("normalize", [True, False])
def test_bad_scores_show_in_their_own_sequence(on, bad, normalize):
    logits = torch.randn(6, 2, 4)
    logits[2, 0, 3] = bad
    logits = on.put(logits, grad=True)
    losses = ctc_loss(logits, [[1], [2]], reduction="none", zero_infinity=True, normalize=normalize)
    losses.sum().backward()
    assert losses.isnan().tolist() == [True, False]
    assert logits.grad[:, 0].isnan().all() and logits.grad[:, 1].isfinite().all()


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_impossible_target(on, zero_infinity):
    logits = on.put(torch.zeros(3, 2, 3) + torch.tensor([[math.nan], [0]]), grad=True)  # too short comes first
    losses = ctc_loss(logits, [[1, 1]] * 2, [2, 3], reduction="none", zero_infinity=zero_infinity)
    losses.backward(on.put([math.inf, 1.0]))
    assert losses.tolist() == pytest.approx([0 if zero_infinity else math.inf, 3 * math.log(3)])
    assert not logits.grad[:, 0].any() and logits.grad[:, 1].any()


def test_empty_things(on):
    uniform = on.put(torch.zeros(3, 3, 3))
    losses, gradient = ctc_loss_and_grad(uniform, [[1]] * 3, [3, 0, 0], [0, 0, 1], normalize=False)
    assert losses.tolist() == [0, 0, math.inf]
    assert gradient[:, 0].tolist() == [[-1, 0, 0]] * 3 and not gradient[:, 1:].any()
    assert ctc_loss(uniform[:, :1], [[]]).item() == pytest.approx(3 * math.log(3))
    assert ctc_loss(uniform[:0], [[], [1], []], reduction="none").tolist() == [0, math.inf, 0]
    nothing = on.put(torch.zeros(3, 0, 3), grad=True)
    assert ctc_loss(nothing, [], reduction="none").shape == (0,)
    mean = ctc_loss(nothing, torch.zeros(0, 2, dtype=torch.long), [], [])
    mean.backward()
    assert mean.item() == 0 and nothing.grad.shape == (3, 0, 3)


def test_reductions(on):
    uniform, targets = on.put(torch.zeros(3, 2, 3)), [[1], [1, 2]]
    assert ctc_loss(uniform, targets, reduction="none").tolist() == pytest.approx([1.504077, 1.686399])
    assert ctc_loss(uniform, targets, reduction="sum").item() == pytest.approx(3.190476)
    assert ctc_loss(uniform, targets).item() == pytest.approx(1.173638)
    case = ragged(12, 70, 6, 3)
    assert ctc_loss(*case.on(on), reduction="sum").item() == pytest.approx(case.exact()[0].sum())


def test_result_depends_on_neither_run_nor_batch_nor_threads(on, threads):
    case = ragged(200, 3 if on.name == "shim" else 32, 5, 60)  # few classes, so labels recur
    threads(1)
    losses, gradient = ctc_loss_and_grad(*case.on(on))
    for count in [2, 3] * (1 if on.name == "shim" else 10):
        threads(count)
        again = ctc_loss_and_grad(*case.on(on))
        assert same_bits(again[0], losses) and same_bits(again[1], gradient)
    frames, length = case.input_lengths[2], case.target_lengths[2]
    alone = ctc_loss_and_grad(on.put(case.logits[:frames, 2]), case.targets[2, :length])
    assert same_bits(alone[0], losses[2]) and same_bits(alone[1], gradient[:frames, 2])


def test_offsets_past_two_to_the_31(on_hardware):
    rows = torch.empty(2**31 + 2**20, dtype=torch.float16, device=on_hardware.device)  # barely touched
    logits = rows.as_strided((9, 3, 7), (2**28, 2**10, 1))
    case = ragged(9, 3, 7, 3, torch.float16)
    logits.copy_(case.logits)
    for got, want in zip(ctc_loss_and_grad(logits, *case[1:]), ctc_loss_and_grad(*case.on(on_hardware)), strict=True):
        assert same_bits(got, want)


def test_gradient_of_over_two_to_the_31_elements(on_cuda):
    logits = torch.randn(512, 130, 32768, dtype=torch.float16, device=on_cuda.device)
    targets = torch.randint(1, 32768, (130, 40))
    losses, gradient = ctc_loss_and_grad(logits, targets)
    alone = ctc_loss_and_grad(logits[:, -1].clone(), targets[-1])
    assert same_bits(alone[0], losses[-1]) and torch.equal(alone[1], gradient[:, -1])
