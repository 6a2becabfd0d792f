"""Surefoot's own records: audio, text, and optionally id, start, duration and channel."""

from surefoot.data.records import Record
from surefoot.tasks.speech.manifests import fields
from surefoot.tasks.speech.segments import part_in

COLUMNS = "audio", "text", "id", "start", "duration", "channel"


def utterance(row: Record, places: fields.Places) -> Record:
    clip = part_in(row, places.file(fields.path_in(row, "audio")))
    return fields.utterance(row.get("id"), row, "text", clip)
