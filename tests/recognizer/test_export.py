"""`ctckit export`, checked in ONNX Runtime and in OpenVINO with its own decoder."""

import json
import sys
import tarfile

import numpy as np
import pytest

import ctckit
from tests.helpers import optional
from tests.recognizer.test_model import LINE, MODEL, TEXT


def deployed_readers(path):
    """Functions from the model's inputs to texts, which use nothing of ctckit's."""
    sys.modules.setdefault("openvino_telemetry", None)  # OpenVINO then uses a stub that reports nothing
    session, openvino = optional("onnxruntime").InferenceSession(path), optional("openvino")
    metadata = session.get_modelmeta().custom_metadata_map
    tokens, blank = json.loads(metadata["tokens"]), int(metadata["blank"])
    model, operators = openvino.Core().read_model(path), optional("openvino.opset6")
    logits, lengths = (result.input_value(0) for result in model.get_results())
    decoder = operators.ctc_greedy_decoder_seq_len(logits, lengths, operators.constant([blank], openvino.Type.i64))
    joined = openvino.Model(decoder.outputs(), model.get_parameters())
    compiled = openvino.compile_model(joined, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def text(ids):
        return ctckit.text.unicode.normalize_text("".join(tokens[index] for index in ids if index not in (blank, -1)))

    def with_onnx_runtime(inputs):
        rows = [scores[:length].argmax(1) for scores, length in zip(*session.run(None, inputs), strict=True)]
        return [text(row[np.diff(row, prepend=-1) != 0]) for row in rows]

    return with_onnx_runtime, lambda inputs: [text(row) for row in compiled(inputs)[0]]


def test_export(command, tmp_path):
    path = tmp_path / "model.onnx"
    result = command("export", MODEL, path)
    assert (result.out, result.err, list(tmp_path.iterdir())) == (f"{path}\n", "", [path])
    assert b"network.py" not in path.read_bytes()
    recognizer = ctckit.Recognizer.load(MODEL, "cpu")
    for read in deployed_readers(path):
        assert read(recognizer.prepare(LINE)) == [TEXT]
        assert read(recognizer.prepare([LINE, np.zeros((10, 900))]))[0] == TEXT
    inputs = recognizer.prepare([LINE, np.zeros((10, 900))])
    compiled = optional("openvino").compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for logits in (compiled(inputs)[0], optional("onnxruntime").InferenceSession(path).run(None, inputs)[0]):
        alone = recognizer.scores(LINE)
        np.testing.assert_allclose(logits[0, : len(alone)], alone, atol=1e-3)  # whatever padding follows it
    assert "pass --overwrite" in command("export", MODEL, path, status=2).err
    assert "there is no folder" in command("export", MODEL, tmp_path / "no" / "model.onnx", status=2).err


@pytest.mark.slow
@pytest.mark.xdist_group("ocr")
def test_real_lines_read_the_same_when_deployed(command, ocr, tmp_path):
    data, model = ocr
    with tarfile.open(data) as archive:
        archive.extractall(tmp_path, [member for member in archive if "/test" in member.name], filter="data")
    files = sorted(tmp_path.rglob("*.png"))
    want = command("recognize", model, *files, "--device", "cpu").out.splitlines()
    command("export", model, tmp_path / "model.onnx")
    recognizer = ctckit.Recognizer.load(model)
    batches = [recognizer.prepare(files[start : start + 16]) for start in range(0, len(files), 16)]
    for read in deployed_readers(tmp_path / "model.onnx"):
        assert len(want) == 315 and [text for batch in batches for text in read(batch)] == want
