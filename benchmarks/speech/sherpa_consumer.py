"""Transcribe WAV files with sherpa-onnx, in an environment without Surefoot, and print JSON.

Arguments: the export's folder, `online` or `offline`, and the files.
"""

import json
import sys
from pathlib import Path

import numpy as np
import sherpa_onnx
import soundfile

RATE, SILENCE = 16_000, 0.66


def offline(graphs, tokens, sounds):
    kind = sherpa_onnx.OfflineRecognizer
    recognizer = (kind.from_transducer if graphs[1:] else kind.from_zipformer_ctc)(*graphs, tokens)
    for sound in sounds:
        stream = recognizer.create_stream()
        stream.accept_waveform(RATE, sound)
        recognizer.decode_stream(stream)
        yield stream.result.text


def online(graphs, tokens, sounds):
    kind = sherpa_onnx.OnlineRecognizer
    recognizer = (kind.from_transducer if graphs[1:] else kind.from_zipformer2_ctc)(tokens, *graphs)
    for sound in sounds:
        stream = recognizer.create_stream()
        stream.accept_waveform(RATE, np.pad(sound, (0, round(SILENCE * RATE))))
        stream.input_finished()
        while recognizer.is_ready(stream):
            recognizer.decode_stream(stream)
        yield recognizer.get_result(stream)


def main():
    folder, kind, *files = sys.argv[1:]
    names = (Path(folder, f"{one}.onnx") for one in ("model", "encoder", "decoder", "joiner"))
    graphs = [str(one) for one in names if one.exists()]
    sounds = (soundfile.read(file, dtype="float32")[0] for file in files)
    texts = {"online": online, "offline": offline}[kind](graphs, f"{folder}/tokens.txt", sounds)
    print(json.dumps([" ".join(text.split()) for text in texts]))


if __name__ == "__main__":
    main()
