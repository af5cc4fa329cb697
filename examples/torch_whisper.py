"""Transcribes a sound file with Whisper, using transformers on the lazyml device.

pip install ".[torch-examples]"
python examples/torch_whisper.py speech.wav [--model openai/whisper-small]

The file may be WAV, FLAC, Ogg or MP3, of any length and rate, with any number of channels.
"""

import argparse

import scipy.signal
import soundfile
import transformers

import lazyml.torch  # noqa: F401


def read_sound(path, rate):
    """One channel of floats, at the rate that the model was trained on."""
    with open(path, "rb") as file:
        samples, recorded_rate = soundfile.read(file, dtype="float32", always_2d=True)
    return scipy.signal.resample_poly(samples.mean(axis=1), rate, recorded_rate)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a name, or a folder")
    parser.add_argument("--language", help="such as 'french'; by default it is detected")
    arguments = parser.parse_args()

    processor = transformers.AutoProcessor.from_pretrained(arguments.model)
    rate = processor.feature_extractor.sampling_rate
    try:
        sound = read_sound(arguments.file, rate)
    except (OSError, soundfile.LibsndfileError) as error:
        parser.error(f"cannot read {arguments.file}: {getattr(error, 'error_string', error)}")
    if not sound.size:
        parser.error(f"{arguments.file} holds no sound")

    # Whisper hears 30 seconds at a time. It needs timestamps to find its way through more.
    is_long = sound.size > processor.feature_extractor.n_samples
    inputs = processor(
        sound,
        sampling_rate=rate,
        truncation=False,
        padding="longest" if is_long else "max_length",
        return_attention_mask=True,
        return_tensors="pt",
    )
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(
        arguments.model, dtype="float32", device_map="lazyml"
    )
    tokens = model.generate(
        **inputs.to("lazyml"), language=arguments.language, return_timestamps=is_long
    )
    print(processor.decode(tokens[0], skip_special_tokens=True).strip())


if __name__ == "__main__":
    main()
