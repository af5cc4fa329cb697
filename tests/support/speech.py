"""Spoken words for tests, from a Piper voice."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import scipy.signal

WORDS = "the sun is shining"
_PHONEMES = "\u00f0\u0259 s\u02c8\u028cn \u026az \u0283\u02c8a\u026an\u026a\u014b."
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def speech(rate):
    """`WORDS` as float32 samples."""
    path, settings = (
        huggingface_hub.hf_hub_download("rhasspy/piper-voices", _VOICE + end)
        for end in ("", ".json")
    )
    settings = json.loads(Path(settings).read_text("utf-8"))
    ids = [settings["phoneme_id_map"][sign][0] for sign in "_".join(f"^{_PHONEMES}$")]
    feed = {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)])}
    without_noise = {"scales": np.float32([0, 1, 0])}
    (sound,) = onnxruntime.InferenceSession(path).run(None, feed | without_noise)
    return scipy.signal.resample_poly(sound.ravel(), rate, settings["audio"]["sample_rate"])
