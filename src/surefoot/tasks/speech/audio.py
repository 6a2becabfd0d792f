"""From a stretch of a recording to its samples, or to the features that Lhotse stored for it."""

import io
import json
import os
import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.errors import BadExample, require
from surefoot.tasks.speech.containers import inspect, shortfall

Samples = NDArray[np.float32]

OVERSHOOT = 0.5
"""Seconds that a segment may reach past the end of its recording, as in Kaldi."""

_BLOCK = 1 << 20
_UNKNOWN_LENGTH = 1 << 60  # libsndfile then gives the largest number that it has
_COMMAND_SECONDS = 600
_STDERR = threading.Lock()


class Clip(NamedTuple):
    """Where an utterance is. Times are in seconds of the source, before any change of speed."""

    source: str
    """An absolute path, or a shell command that writes audio."""
    start: float = 0
    duration: float | None = None
    channel: int | None = None
    """Default: the mean of all."""
    command: bool = False
    features: str | None = None
    """A Lhotse Features object as JSON. With one, the clip is for `read_features` alone."""
    folder: str | None = None
    """Where a command runs."""
    speed: float = 1
    gain: float = 1
    elsewhere: tuple[str, ...] = ()
    """The other places where a missing file was looked for."""

    def pack(self) -> str:
        usual = self._field_defaults
        return json.dumps({k: v for k, v in self._asdict().items() if v != usual.get(k)})

    @classmethod
    def unpack(cls, packed: str) -> "Clip":
        fields = json.loads(packed)
        fields["elsewhere"] = tuple(fields.get("elsewhere", ()))
        return cls(**fields)


def length_at(samples: int, speed: float) -> int:
    return max(1, round(samples / speed))


def read(clip: Clip, rate: int, speed: float = 1.0, run_commands: bool = False) -> Samples:
    """Mono samples in [-1, 1]. A speed over 1 makes them fewer and higher, as sox's does."""
    with _open(clip, run_commands) as file:
        channels, own_rate = _decode(clip, file)
    samples = _mono(clip, channels)
    length = length_at(length_at(len(samples), own_rate * clip.speed / rate), speed)
    if (played_at := own_rate * clip.speed * speed) != rate:
        samples = require("soxr", "speech", "Resampling audio").resample(samples, played_at, rate)
    if len(samples) < length:
        samples = np.pad(samples, (0, length - len(samples)))
    clipped: Samples = np.clip(samples[:length] * np.float32(clip.gain), -1, 1)
    return clipped


def read_features(clip: Clip) -> Samples:
    """[frames, 80], as they were stored."""
    lhotse = require("lhotse", "lhotse", "Reading Lhotse's stored features")
    way_out = "Compute the features again, or --set options.features=false to read the audio."
    if not os.path.exists(clip.source):
        raise _missing(clip)
    try:
        stored = lhotse.Features.from_dict(json.loads(clip.features or ""))
        frames = np.asarray(stored.load(start=clip.start, duration=clip.duration), np.float32)
    except MemoryError:
        raise
    except Exception as error:  # each kind of storage fails in its own way
        reason = f"cannot be read as features ({error!r:.200}). {way_out}"
        raise _bad(clip, "unreadable-audio", reason) from error
    if frames.shape[1:] != (stored.num_features,):
        raise _bad(clip, "unreadable-audio", f"holds features of shape {frames.shape}. {way_out}")
    seconds = len(frames) * stored.frame_shift
    if seconds < (wanted := clip.duration or stored.duration) - OVERSHOOT:
        raise _bad(clip, "truncated-audio", f"holds {seconds:.2f} s of {wanted:.2f}. {way_out}")
    if not len(frames):
        raise _bad(clip, "empty-audio", "holds no frames for this utterance. Check its times.")
    if not np.isfinite(frames).all():
        raise _bad(clip, "non-finite-audio", f"holds NaN or infinite features. {way_out}")
    return frames


def words_of(command: str) -> list[str]:
    return re.findall(r"[^\s\0|;&<>'\"]+", command)


def _bad(clip: Clip, code: str, reason: str) -> BadExample:
    if not clip.command:
        return BadExample(code, f"{clip.source} {reason}", [clip.source, *clip.elsewhere])
    # Any of its words may be a file or a program that it lacks.
    words = [] if code == "command-not-allowed" else words_of(clip.source)
    needs = [*words, *(os.path.join(clip.folder or "", word) for word in words)]
    return BadExample(code, f"`{clip.source:.200}` {reason}", [n for n in needs if _may_be_file(n)])


def _may_be_file(path: str) -> bool:
    return os.path.isfile(path) or not os.path.exists(path)


def _missing(clip: Clip) -> BadExample:
    way_out = "Mend the path, or --set options.audio_root=FOLDER if it is relative to another."
    if clip.features:
        way_out += " To read the audio instead: --set options.features=false"
    return _bad(clip, "missing-audio", f"does not exist. {way_out}")


def _cut_short(clip: Clip, evidence: str) -> BadExample:
    return _bad(clip, "truncated-audio", f"is cut short: {evidence}. Copy the audio again.")


def _open(clip: Clip, run_commands: bool) -> IO[bytes]:
    if clip.command:
        return io.BytesIO(_run(clip, run_commands))
    if not os.path.isfile(clip.source):  # to open a named pipe would be to wait for ever
        if os.path.exists(clip.source):
            raise _bad(clip, "unreadable-audio", "is not a file. Name an audio file.")
        raise _missing(clip)
    if clip.source.lower().endswith(".raw"):
        raise _bad(clip, "unreadable-audio", "has no header to give its rate. Convert it to WAV.")
    try:
        return open(clip.source, "rb", buffering=0)
    except OSError as error:
        reason = f"cannot be opened ({error.strerror}). Check the file."
        raise _bad(clip, "unreadable-audio", reason) from error


def _run(clip: Clip, allowed: bool) -> bytes:
    if not allowed:
        reason = "is a shell command. If you trust this data: --set options.run_commands=true"
        raise _bad(clip, "command-not-allowed", reason)
    way_out = f"Try it in a shell, in {clip.folder or os.getcwd()}."
    try:
        done = subprocess.run(
            clip.source,
            shell=True,
            cwd=clip.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_COMMAND_SECONDS,
            check=False,
        )
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise _bad(clip, "command-failed", f"failed ({error}). {way_out}") from error
    if done.returncode or not done.stdout:
        said = " ".join(done.stderr.decode(errors="replace").split())[-200:] or "no output"
        reason = f"failed with status {done.returncode} ({said}). {way_out}"
        raise _bad(clip, "command-failed", reason)
    return done.stdout


def _decode(clip: Clip, file: IO[bytes]) -> tuple[Samples, int]:
    """[samples, channels], and their rate."""
    soundfile = require("soundfile", "speech", "Reading audio")
    if not file.seek(0, os.SEEK_END):
        raise _bad(clip, "empty-audio", "is an empty file. Copy the audio again.")
    container = inspect(file)
    file.seek(0)
    hushed = _hushed if container.maybe_mp3 else nullcontext
    try:
        with hushed():
            source = file if clip.command else os.fsencode(clip.source)
            sound = _sound_file()(container.mended or source)
    except soundfile.LibsndfileError as error:
        if container.damage:
            raise _cut_short(clip, container.damage) from error
        reason = (
            f"cannot be read as audio ({error.error_string.rstrip('.')}). "
            "Copy it again, or convert it to WAV, FLAC, MP3 or OGG."
        )
        raise _bad(clip, "unreadable-audio", reason) from error
    with sound:
        rate, total = sound.samplerate, sound.frames
        first = round(clip.start * rate)
        to_end = clip.duration is None or clip.duration == -1
        last = total if to_end else first + round((clip.duration or 0) * rate)
        damage = container.damage or shortfall(sound)
        blocks, at = [np.zeros((0, sound.channels), np.float32)], min(first, total)
        try:
            if 0 < first < total:
                lead = min(first, _lead(sound, first))
                with hushed():
                    sound.seek(first - lead)
                    sound.read(lead, "float32")
            while at < min(last, total):
                blocks.append(sound.read(min(min(last, total) - at, _BLOCK), "float32", True))
                at += len(blocks[-1])
                if not len(blocks[-1]):
                    break
        except soundfile.LibsndfileError as error:
            raise _cut_short(clip, f"decoding fails ({error.error_string.rstrip('.')})") from error
    if damage and (to_end or at < last):
        raise _cut_short(clip, damage)
    if container.counted and at < min(last, total) and total < _UNKNOWN_LENGTH:
        raise _cut_short(clip, f"it ends at {at / rate:.2f} s of {total / rate:.2f}")
    if 0 < first >= at or (not to_end and last > at + OVERSHOOT * rate):
        reason = (
            f"ends at {at / rate:.2f} s, and the utterance reaches to "
            f"{(first if to_end else last) / rate:.2f} s. "
            "Check its times, or copy the audio again."
        )
        raise _bad(clip, "truncated-audio", reason)
    return blocks[1] if len(blocks) == 2 else np.concatenate(blocks), rate


def _lead(sound: Any, first: int) -> int:
    """How many samples before `first` decoding must start, to be right from there on."""
    if sound.format == "MP3":
        return 16 * 1152  # a frame borrows bits from those before it
    if sound.subtype == "VORBIS" and sound.frames < _UNKNOWN_LENGTH:
        # A seek into the last page, of up to 255 packets, lands in the wrong place.
        return max(0, first - (int(sound.frames) - 256 * 2048))
    return 0


def _mono(clip: Clip, channels: Samples) -> Samples:
    count = channels.shape[1]
    if not len(channels):
        raise _bad(clip, "empty-audio", "holds no samples for this utterance. Remove the row.")
    if clip.channel is not None:
        if clip.channel >= count:
            reason = f"has no channel {clip.channel}. It has {count}, numbered from 0."
            raise _bad(clip, "unreadable-audio", reason)
        channels = channels[:, clip.channel, None]
    if not np.isfinite(channels).all():
        raise _bad(clip, "non-finite-audio", "holds NaN or infinite samples. Make the audio again.")
    if channels.shape[1] == 1:
        return channels[:, 0]
    mean: Samples = np.einsum("ij->i", channels / np.float32(count))  # `mean` is slow on short rows
    return mean


@cache
def _sound_file() -> Any:
    # soundfile seeks after every read if it can, which restarts an MP3 decoder with a click and
    # fails at the end of a FLAC stream whose length is not known.
    base = require("soundfile", "speech", "Reading audio").SoundFile
    return type("SoundFile", (base,), {"seekable": lambda _: False})


@contextmanager
def _hushed() -> Iterator[None]:
    """libmpg123 writes to standard error about odd headers, and after most seeks."""
    with _STDERR, open(os.devnull, "wb") as nowhere:
        kept = os.dup(2)
        try:
            os.dup2(nowhere.fileno(), 2)
            yield
        finally:
            os.dup2(kept, 2)
            os.close(kept)
