"""NeMo's manifests."""

from surefoot.data.records import Record
from surefoot.tasks.speech.manifests import fields
from surefoot.tasks.speech.segments import number_in, segment

COLUMNS = "audio_filepath", "text", "id", "offset", "duration"


def utterance(row: Record, places: fields.Places) -> Record:
    clip = places.file(fields.path_in(row, "audio_filepath"))
    # With no offset, the duration only describes the file, and is often rounded.
    if (offset := number_in(row, "offset")) is not None:
        clip = segment(clip, offset, number_in(row, "duration") or None)
    return fields.utterance(row.get("id"), row, "text", clip)
