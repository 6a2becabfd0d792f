import kaldi_native_fbank
import numpy as np
import pytest
import soundfile
import torch
from lhotse import Fbank

from surefoot.errors import InputError
from surefoot.tasks.speech import demo_data, metrics
from surefoot.tasks.speech.features import augment, fbank, windowing
from surefoot.tasks.speech.features.centring import centred
from surefoot.tasks.speech.manifests import Manifests
from surefoot.tasks.speech.models.presets import PRESETS

SPEECH = np.concatenate([samples for samples, _ in demo_data.utterances(3, 0)])


@pytest.mark.parametrize("length", [100, 399, 1679, 1680, len(SPEECH)])
def test_filterbanks_are_kaldis(length):
    extractor = kaldi_native_fbank.OnlineFbank(windowing.fbank_options())
    extractor.accept_waveform(16_000, SPEECH[:length])
    extractor.input_finished()
    expected = np.stack([extractor.get_frame(n) for n in range(extractor.num_frames_ready)])
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_allclose(fbank.filterbank(SPEECH[:length]), expected, atol=2e-3)


def test_filterbanks_are_those_that_icefall_trains_on():
    expected = Fbank().extract(SPEECH, 16_000)
    np.testing.assert_allclose(fbank.filterbank(SPEECH), expected, atol=2e-3)


@pytest.mark.parametrize("frames", [9, 40, 3000])
def test_spec_augment_masks_within_its_limits_and_keeps_the_length(frames):
    features = np.random.default_rng(0).normal(size=(frames, 80)).astype(np.float32)
    before, spans, bands = features.copy(), [], []
    for seed in range(60):
        (found,) = augment.spec_augment(features, np.random.default_rng(seed), 1, [100, 27])
        assert found.shape == features.shape and found.dtype == np.float32
        spans.append((found == features.mean()).all(1).mean())
        bands.append((found == features.mean()).all(0).sum())
    assert 0.08 < max(spans) <= 0.15 and 30 < max(bands) <= 54
    assert np.array_equal(features, before)


def test_no_mask_of_tiny_hides_a_whole_word():
    features = np.random.default_rng(0).normal(size=(600, 80)).astype(np.float32)
    spans = []
    for seed in range(60):
        random = np.random.default_rng(seed)
        (found,) = augment.spec_augment(features, random, 1, PRESETS["tiny"].widest_masks)
        masked = (found == features.mean()).all(1)
        spans += np.diff(np.flatnonzero(np.diff(masked, prepend=0, append=0)))[::2].tolist()
    assert len(spans) > 200 and np.quantile(spans, 0.9) <= 15


@pytest.mark.parametrize("decibels", [-20, 6])
def test_a_gain_on_the_features_is_a_gain_on_the_samples(decibels):
    samples = np.random.default_rng(0).normal(0, 0.3, 8000).astype(np.float32)
    samples[4000:] = 0
    expected = fbank.filterbank(samples * np.float32(10 ** (decibels / 20)))
    found = augment.amplified(fbank.filterbank(samples), decibels)
    np.testing.assert_allclose(found, expected, atol=1e-2)


def test_noise_is_mixed_in_at_the_asked_ratio_from_anywhere_in_a_file(tmp_path):
    soundfile.write(tmp_path / "ramp.wav", np.linspace(0.1, 0.9, 400_000), 8000)
    (tmp_path / "bad.wav").write_text("not audio")
    noises = augment.NoiseSource((str(tmp_path),), Manifests(), False, (12, 12), 1)
    drawn = [noises.draw(np.random.default_rng(seed), len(SPEECH), 16_000) for seed in range(20)]
    added = augment.mix(SPEECH, *drawn[0]) - SPEECH
    assert 10 * np.log10((SPEECH**2).sum() / (added**2).sum()) == pytest.approx(12, abs=0.01)
    assert np.ptp([noise.mean() for noise, _ in drawn]) > 0.3
    assert ["bad.wav" in fault for fault in noises.survey()[1]] == [True]
    with pytest.raises(InputError, match="no usable audio"):
        augment.NoiseSource((str(tmp_path / "bad.wav"),), Manifests(), False, (0, 0), 1).survey()


def test_noise_adds_its_energy_to_stored_features():
    speech, noise = (fbank.filterbank(one) for one in (SPEECH, SPEECH[::-1] / 7))
    mixed = augment.mix_features(speech, noise, 0.25)
    assert np.exp(mixed).sum() / np.exp(speech).sum() == pytest.approx(1.25, rel=1e-3)


def test_a_long_recording_is_split_at_pauses_and_nothing_is_lost():
    sound = np.random.default_rng(0).normal(size=70 * 16_000).astype(np.float32)
    for second in 24, 51:
        sound[second * 16_000 : second * 16_000 + 3200] = 0
    windows = list(windowing.split_windows(sound))
    assert [len(one) / 16_000 for one in windows] == pytest.approx([24.1, 27, 18.9])
    assert np.array_equal(np.concatenate(windows), sound)


def test_error_rates_are_over_the_whole_corpus():
    found = metrics.scores(metrics.counts(["a x c d", ""], ["a b c", "ef"]))
    assert found == {"wer": 75, "cer": pytest.approx(500 / 7), "words": 4} | dict.fromkeys(
        ["substitutions", "deletions", "insertions"], 1
    )


@pytest.mark.parametrize("dither", [0, 1])
def test_digital_silence_does_not_move_the_features_of_speech(dither):
    noise = np.random.default_rng(0).triangular(-1, 0, 1, 80_000).round() * dither / 32768
    speech, silence = fbank.filterbank(SPEECH), fbank.filterbank(noise.astype(np.float32))
    alone, found = (centred(one, PRESETS["tiny"]) for one in (speech, np.r_[speech, silence]))
    np.testing.assert_allclose(found[: len(speech)], alone, atol=1e-5)
    np.testing.assert_allclose(found[-1], alone.min(0), atol=1e-5)
    assert np.isfinite(centred(silence, PRESETS["tiny"])).all()
