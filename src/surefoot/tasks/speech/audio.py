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
from surefoot.tasks.speech.containers import Container, inspect, shortfall

Samples = NDArray[np.float32]

OVERSHOOT = 0.5
"""Seconds that a segment may reach past the end of its recording, as in Kaldi."""

RATES = 1000, 768_000
MAX_HOURS = 24
MAX_HELD = 3600 * 16_000
"""The most samples of a clip that is read in one piece."""
TOO_LONG = "audio-too-long"
FILE_EACH = "lilcom_files", "numpy_files"
ARCHIVES = "lilcom_chunky", "lilcom_hdf5", "chunked_lilcom_hdf5", "numpy_hdf5"
"""Lhotse's other kinds of storage run commands, fetch addresses or unpickle."""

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
    parts = list(blocks(clip, rate, speed, run_commands, MAX_HELD / rate))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def blocks(
    clip: Clip,
    rate: int,
    speed: float = 1.0,
    run_commands: bool = False,
    most_seconds: float = MAX_HOURS * 3600,
) -> Iterator[Samples]:
    """What `read` gives, in pieces. Damage may show only after the last."""
    with _open(clip, run_commands) as file, _opened_as_sound(clip, file) as (sound, container):
        played_at = (own_rate := sound.samplerate * clip.speed) * speed
        if not RATES[0] <= own_rate <= RATES[1]:
            reason = (
                f"is to be played at {own_rate:,.7g} Hz, and the limits are {RATES[0]:,} and "
                f"{RATES[1]:,}. Check its header, and any change of speed."
            )
            raise _bad(clip, "unreadable-audio", reason)
        soxr = None if played_at == rate else require("soxr", "speech", "Resampling audio")
        resampler = soxr and soxr.ResampleStream(played_at, rate, 1)
        taken, given, held = 0, 0, np.zeros(0, np.float32)
        for channels in _decode(clip, sound, container, most_seconds):
            if taken:
                yield _scaled(clip, held)
            taken, given, held = taken + len(channels), given + len(held), _mono(clip, channels)
            held = resampler.resample_chunk(held) if resampler else held
    if not taken:
        raise _bad(clip, "empty-audio", "holds no samples for this utterance. Remove the row.")
    if resampler:
        held = np.concatenate([held, resampler.resample_chunk(held[:0], last=True)])
    left = max(0, length_at(length_at(taken, own_rate / rate), speed) - given)
    yield _scaled(clip, held[:left] if len(held) >= left else np.pad(held, (0, left - len(held))))


def _scaled(clip: Clip, samples: Samples) -> Samples:
    clipped: Samples = samples * np.float32(clip.gain)
    clipped.clip(-1, 1, out=clipped)
    return clipped


def read_features(clip: Clip) -> Samples:
    """[frames, 80], as they were stored."""
    lhotse = require("lhotse", "lhotse", "Reading Lhotse's stored features")
    way_out = "Compute the features again, or --set options.features=false to read the audio."
    if not os.path.exists(clip.source):
        raise _missing(clip)
    try:
        stored = lhotse.Features.from_dict(_in_source(clip))
        if (wanted := clip.duration or stored.duration) > (most := MAX_HELD / 16_000):
            raise _too_long(clip, most)
        frames = np.asarray(stored.load(start=clip.start, duration=clip.duration), np.float32)
    except (BadExample, MemoryError):
        raise
    except Exception as error:  # each kind of storage fails in its own way
        reason = f"cannot be read as features ({error!r:.200}). {way_out}"
        raise _bad(clip, "unreadable-audio", reason) from error
    if frames.shape[1:] != (stored.num_features,):
        raise _bad(clip, "unreadable-audio", f"holds features of shape {frames.shape}. {way_out}")
    seconds = len(frames) * stored.frame_shift
    if seconds < wanted - OVERSHOOT:
        raise _bad(clip, "truncated-audio", f"holds {seconds:.2f} s of {wanted:.2f}. {way_out}")
    if not len(frames):
        raise _bad(clip, "empty-audio", "holds no frames for this utterance. Check its times.")
    if not np.isfinite(frames).all():
        raise _bad(clip, "non-finite-audio", f"holds NaN or infinite features. {way_out}")
    return frames


def _in_source(clip: Clip) -> dict[str, Any]:
    """Its features, to be read from its own file and nowhere else. Lhotse runs a `pipe:` path."""
    stored: dict[str, Any] = json.loads(clip.features or "")
    folder, name = os.path.split(source := os.path.abspath(clip.source))
    if stored["storage_type"] not in FILE_EACH + ARCHIVES or not os.path.isfile(source):
        raise ValueError("they are not in a plain file")
    if stored["storage_type"] in FILE_EACH:
        return stored | {"storage_path": folder, "storage_key": name}
    return stored | {"storage_path": source}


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


def _too_long(clip: Clip, seconds: float) -> BadExample:
    reason = f"is over the limit of {seconds / 3600:g} h. Cut it shorter, or mend its header."
    return _bad(clip, TOO_LONG, reason)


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


@contextmanager
def _opened_as_sound(clip: Clip, file: IO[bytes]) -> Iterator[tuple[Any, Container]]:
    soundfile = require("soundfile", "speech", "Reading audio")
    if not file.seek(0, os.SEEK_END):
        raise _bad(clip, "empty-audio", "is an empty file. Copy the audio again.")
    container = inspect(file)
    file.seek(0)
    path = clip.source if os.name == "nt" else os.fsencode(clip.source)  # each takes any name so
    try:
        with _hushed() if container.maybe_mp3 else nullcontext():
            sound = _sound_file()(container.mended or (file if clip.command else path))
    except soundfile.LibsndfileError as error:
        if container.damage:
            raise _cut_short(clip, container.damage) from error
        reason = (
            f"cannot be read as audio ({error.error_string.rstrip('.')}). "
            "Copy it again, or convert it to WAV, FLAC, MP3 or OGG."
        )
        raise _bad(clip, "unreadable-audio", reason) from error
    with sound:
        yield sound, container


def _decode(clip: Clip, sound: Any, container: Container, most_seconds: float) -> Iterator[Samples]:
    """Blocks of [samples, channels]."""
    rate, total, damage = sound.samplerate, sound.frames, container.damage or shortfall(sound)
    to_end = clip.duration is None or clip.duration == -1
    first = round(min(clip.start * rate, _UNKNOWN_LENGTH))
    last = total if to_end else first + round(min((clip.duration or 0) * rate, _UNKNOWN_LENGTH))
    at, end, most = min(first, total), min(last, total), most_seconds * rate * clip.speed
    if end - at > most and container.counted and total < _UNKNOWN_LENGTH:
        raise _too_long(clip, most_seconds)
    size = min(_BLOCK // sound.channels, 60 * rate)  # resampling may make them many more
    try:
        if 0 < first < total:
            lead = min(first, _lead(sound, first))
            with _hushed() if container.maybe_mp3 else nullcontext():
                sound.seek(first - lead)
                for done in range(0, lead, size):
                    sound.read(min(size, lead - done), "float32")
        while at < end and len(block := sound.read(min(end - at, size), "float32", True)):
            if (at := at + len(block)) - first > most:
                raise _too_long(clip, most_seconds)
            yield block
    except require("soundfile", "speech", "Reading audio").LibsndfileError as error:
        raise _cut_short(clip, f"decoding fails ({error.error_string.rstrip('.')})") from error
    if damage and (to_end or at < last):
        raise _cut_short(clip, damage)
    if container.counted and at < end and total < _UNKNOWN_LENGTH:
        raise _cut_short(clip, f"it ends at {at / rate:.2f} s of {total / rate:.2f}")
    if 0 < first >= at or (not to_end and last > at + OVERSHOOT * rate):
        reason = (
            f"ends at {at / rate:.2f} s, and the utterance reaches to "
            f"{(first if to_end else last) / rate:.2f} s. "
            "Check its times, or copy the audio again."
        )
        raise _bad(clip, "truncated-audio", reason)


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
