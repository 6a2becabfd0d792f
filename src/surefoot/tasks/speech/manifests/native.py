"""Surefoot's own records: audio, text, and optionally id, start, duration and channel."""

from surefoot.data.records import Record
from surefoot.tasks.speech.manifests import fields

COLUMNS = "audio", "text", "id", "start", "duration", "channel"


def utterance(row: Record, places: fields.Places) -> Record:
    clip = places.file(fields.path_in(row, "audio"))._replace(channel=fields.channel_in(row))
    clip = fields.segment(clip, fields.number_in(row, "start"), fields.number_in(row, "duration"))
    return fields.utterance(row.get("id"), row, "text", clip)
