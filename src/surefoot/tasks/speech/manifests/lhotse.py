"""Lhotse's cuts, and its recordings with or without their supervisions."""

import json
import os
from pathlib import Path
from typing import Any

from surefoot.data import records
from surefoot.data.records import Record, Rows
from surefoot.errors import BadExample
from surefoot.tasks.speech.clips import OVERSHOOT, Clip
from surefoot.tasks.speech.manifests import fields
from surefoot.tasks.speech.manifests.joining import indexed
from surefoot.tasks.speech.segments import number_in, segment
from surefoot.tasks.speech.stored_features import ARCHIVES, FILE_EACH

_FILTERBANKS = "fbank", "kaldi-fbank", "kaldifeat-fbank"


def cuts(rows: Rows) -> Rows:
    """A row for each supervision, which holds its cut."""
    for line, cut in rows:
        if isinstance(cut, BadExample):
            yield line, cut
            continue
        supervisions = cut.pop("supervisions", None) or [{}]
        if isinstance(supervisions, list) and all(isinstance(one, dict) for one in supervisions):
            yield from ((line, {"id": cut.get("id"), **one, "cut": cut}) for one in supervisions)
        else:
            problem = BadExample("wrong-type", '"supervisions" must be a list of objects.')
            yield line, fields.named(problem, cut.get("id"))


def recordings(rows: Rows) -> Rows:
    for line, row in rows:
        if isinstance(row, BadExample):
            yield line, row
        else:
            yield line, {"id": row.get("id"), "cut": {"recording": row}}


def supervisions(rows: Rows, path: Path) -> Rows:
    """`path` holds their recordings."""
    # A broken line there is reported at each supervision that needs it.
    known = ((str(row.get("id")), row) for _, row in records.read(path) if isinstance(row, dict))
    with indexed(path, known) as index:
        for line, row in rows:
            if isinstance(row, BadExample):
                yield line, row
                continue
            try:
                if (recording := index.get(name := str(row.get("recording_id")))) is None:
                    message = f"{path} has no readable recording {name}. Add it, or remove this."
                    raise BadExample("missing-audio", message)
            except BadExample as problem:
                yield line, fields.named(problem, row.get("id"))
            else:
                yield line, {**row, "cut": {"recording": recording}}


def utterance(row: Record, places: fields.Places, features: bool) -> Record:
    try:
        clip = _clip(row, row["cut"], places, features)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        message = f"This is not as Lhotse writes it ({error!r:.100}). Try `lhotse validate` on it."
        raise BadExample("unreadable", message) from error
    return fields.utterance(row.get("id"), row, "text", clip)


def _clip(supervision: Record, cut: Record, places: fields.Places, features: bool) -> Clip:
    if (kind := cut.get("type", "Cut")) not in ("MonoCut", "MultiCut", "Cut"):
        way_out = "Use the cuts from before mixing or padding, or write them with save_audios."
        raise fields.unsupported(f"A {kind} cannot be read. {way_out}")
    start, duration = _times(supervision, cut)
    stored = cut.get("features")
    if stored and features and _usable(stored):
        return segment(_stored(stored, places), start, duration)
    if not cut.get("recording"):
        raise _no_recording(stored)
    channels = supervision.get("channel", cut.get("channel"))
    clip = _recorded(cut["recording"], channels, places)
    return segment(clip, start * clip.speed, duration and duration * clip.speed)


def _times(supervision: Record, cut: Record) -> tuple[float, float | None]:
    """Within the recording."""
    offset, whole = number_in(cut, "start") or 0, number_in(cut, "duration")
    start = number_in(supervision, "start") or 0
    if (duration := number_in(supervision, "duration")) is None:
        return offset, whole
    if whole is None:
        return start, duration
    if start < -OVERSHOOT or start + duration > whole + OVERSHOOT:
        raise BadExample(
            "bad-segment",
            f"It runs from {start:g} s to {start + duration:g} s of a cut of {whole:g} s, so "
            "some of its words are not in the cut. Make the cuts with trim_to_supervisions.",
        )
    overhang = max(0, -start) + max(0, start + duration - whole)
    return offset + max(0, start), max(0, duration - overhang)


def _usable(stored: Record) -> bool:
    return (
        stored["type"] in _FILTERBANKS
        and stored["num_features"] == 80
        and abs(stored.get("frame_shift", 0) - 0.01) < 1e-4
        and stored["storage_type"] in FILE_EACH + ARCHIVES
        and len(_listed(stored.get("channels"))) <= 1
    )


def _stored(stored: Record, places: fields.Places) -> Clip:
    path = fields.path_in(stored, "storage_path")
    if stored["storage_type"] in FILE_EACH:
        clip = places.file(os.path.join(path, fields.path_in(stored, "storage_key")))
        where = dict(zip(("storage_path", "storage_key"), os.path.split(clip.source), strict=True))
    else:
        clip = places.file(path)
        where = {"storage_path": clip.source}
    return clip._replace(features=json.dumps({**stored, **where}))


def _no_recording(stored: Record | None) -> BadExample:
    if not stored:
        return BadExample("missing-audio", "It has no recording and no features. Remove the cut.")
    if _usable(stored):
        return fields.unsupported("It has features and no recording: --set options.features=true")
    return fields.unsupported(
        f"It has no recording, and its features ({stored['num_features']} bins of "
        f"{stored['type']} every {stored.get('frame_shift')} s, in {stored['storage_type']} "
        "storage) are not 80-bin, 10 ms filterbanks of one channel in a local file. "
        "Use cuts that name their recordings' files."
    )


def _recorded(recording: Record, channels: Any, places: fields.Places) -> Clip:
    """Several channels are averaged if they are all those of one file. Else the first is read."""
    wanted = _listed(channels) or recording["sources"][0]["channels"]
    source = next((one for one in recording["sources"] if wanted[0] in one["channels"]), None)
    if source is None:
        raise BadExample("bad-segment", f"Its recording has no channel {wanted[0]}. Mend it.")
    if source["type"] == "file":
        clip = places.file(fields.path_in(source, "source"))
    elif source["type"] == "command":
        clip = places.command(source["source"].strip())
    else:
        way_out = "Write the audio to files, with save_audios."
        raise fields.unsupported(f"A source of type {source['type']} cannot be read. {way_out}")
    if len(wanted) == 1 or not set(source["channels"]) <= set(wanted):
        clip = clip._replace(channel=source["channels"].index(wanted[0]))
    for transform in recording.get("transforms") or []:
        clip = _transformed(clip, transform["name"], transform["kwargs"])
    return clip


def _transformed(clip: Clip, name: str, arguments: Record) -> Clip:
    if name == "Resample":  # all audio is resampled to the model's rate
        return clip
    factor = number_in(arguments, "factor") or 0
    if name == "Speed" and 0.1 <= factor <= 10:
        return clip._replace(speed=clip.speed * factor)
    if name == "Volume":
        return clip._replace(gain=clip.gain * factor)
    way_out = "Use the manifest from before it, or write the audio to files with save_audios."
    raise fields.unsupported(f"The transform {name} {arguments!r:.60} cannot be made. {way_out}")


def _listed(channels: Any) -> list[int]:
    return [] if channels is None else channels if isinstance(channels, list) else [channels]
