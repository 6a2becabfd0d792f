"""Strings of spoken digits with pauses and repeats, joined from the Free Spoken Digit Dataset."""

from pathlib import Path

import numpy as np
import soundfile

from benchmarks.datasets import an4, fsdd

RATE, WORDS = 8000, 8
_NOISE = 3e-4


def prepare(data: Path, work: Path, vocabulary: int, seed: int, minutes: float = 3) -> Path:
    """Returns a folder with train.jsonl, dev.jsonl and test.jsonl, all of one speaker.

    The seed picks the speaker and the words. Each row has its words' true `times`.
    """
    folder, takes = work / f"digits-{vocabulary}-{seed}", fsdd.prepare(data, work, dev_takes=5)
    if (folder / "test.jsonl").exists():
        return folder
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng([vocabulary, seed])
    words = random.choice(fsdd.DIGITS, vocabulary, replace=False)
    for split in "train", "dev", "test":
        rows = an4.read(takes / f"{split}.jsonl")
        speakers = sorted({_speaker(row) for row in rows})
        own = [
            r for r in rows if _speaker(r) == speakers[seed % len(speakers)] and r["text"] in words
        ]
        strings, seconds = [], 0
        while seconds < 60 * minutes:
            sound, row = _string(own, random)
            soundfile.write(file := folder / f"{split}-{len(strings)}.wav", sound, RATE)
            strings.append({"audio": str(file), **row})
            seconds += len(sound) / RATE
        an4.write(folder / f"{split}.jsonl", strings)
    return folder


def _speaker(row):
    return Path(row["audio"]).stem.split("_")[1]


def _string(takes, random):
    parts, chosen, times = [np.zeros(int(random.uniform(0.3, 1) * RATE))], [], []
    for _ in range(WORDS):
        repeats = chosen and random.random() < 0.25
        pool = [row for row in takes if not repeats or row["text"] == chosen[-1]]
        take, start = pool[random.integers(len(pool))], sum(map(len, parts)) / RATE
        parts.append(soundfile.read(take["audio"])[0])
        chosen.append(take["text"])
        times.append([start, start + len(parts[-1]) / RATE])
        pause = random.uniform(0.5, 1.5) if random.random() < 0.1 else random.uniform(0.05, 0.3)
        parts.append(np.zeros(int(pause * RATE)))
    sound = np.concatenate(parts)
    return sound + random.normal(0, _NOISE, len(sound)), {"text": " ".join(chosen), "times": times}
