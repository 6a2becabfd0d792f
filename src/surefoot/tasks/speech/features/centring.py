"""Subtracting an utterance's mean from its filterbanks (cepstral mean normalisation)."""

import numpy as np

from surefoot.tasks.speech.audio.decode import Samples
from surefoot.tasks.speech.models.presets import Shape

SILENT = -12.3
"""No bin reaches this in digital silence, or in the dither of 16-bit audio. Room tone does."""


def centred(features: Samples, shape: Shape) -> Samples:
    """Return the features as a model of this shape takes them.

    Digital silence would pull the mean far down. So it is left out, and raised to the quietest
    level that each bin has in the rest.
    """
    if not shape.centred:
        return features
    sound, heard = features, features.max(1) > SILENT
    if shape.skips_silence and heard.any() and not heard.all():
        sound = features[heard]
        features = np.where(heard[:, None], features, sound.min(0))
    mean: Samples = sound.mean(0)
    return features - mean
