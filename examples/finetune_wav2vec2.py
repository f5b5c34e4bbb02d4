"""One fine-tuning step of Hugging Face's Wav2Vec2ForCTC, with ctckit's loss in place of the built-in one.

pip install ".[torch]" transformers soundfile
python examples/finetune_wav2vec2.py speech.flac "WHAT IS SAID IN IT"
"""

import argparse

import soundfile
import torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

import ctckit

MODEL = "facebook/wav2vec2-base-960h"


def make_batch(processor, recordings, texts, rate):
    audio = processor(recordings, sampling_rate=rate, padding=True, return_attention_mask=True, return_tensors="pt")
    tokens = processor.tokenizer(texts, padding=True, return_tensors="pt")
    return {**audio, "labels": tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)}


def loss_of(model, input_values, attention_mask, labels):
    """Equals `model(input_values, attention_mask, labels=labels).loss`.

    The logits go in as they are: batch first, in any precision, with no log-softmax. The -100 padding of the
    labels gives their lengths, so nothing waits for the GPU.
    """
    return ctckit.ctc_loss(
        model(input_values, attention_mask).logits,
        labels,
        model._get_feat_extract_output_lengths(attention_mask.sum(1)),
        blank=model.config.pad_token_id,
        reduction=model.config.ctc_loss_reduction,
        zero_infinity=model.config.ctc_zero_infinity,
        batch_first=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("audio", help="a mono recording at 16 kHz")
    parser.add_argument("text", help="its transcript")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # This checkpoint has no embedding for masked frames, so it is trained without masking any.
    model = Wav2Vec2ForCTC.from_pretrained(MODEL, mask_time_prob=0.0).to(device).train()
    model.freeze_feature_encoder()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    recording, rate = soundfile.read(options.audio, dtype="float32")
    batch = make_batch(Wav2Vec2Processor.from_pretrained(MODEL), [recording], [options.text.upper()], rate)
    loss = loss_of(model, **{name: tensor.to(device) for name, tensor in batch.items()})
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
