"""Export a seq2seq model as a folder that both CTranslate2 and transformers load.

The converter makes assumptions about each architecture that a trained model may not meet. They are
made true here, without changing what the model computes.
"""

from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import torch
from ctranslate2.converters import TransformersConverter
from numpy.typing import NDArray

from surefoot.errors import InputError
from surefoot.exports.result import ExportResult, check_agreement
from surefoot.tasks.base import INT8
from surefoot.tasks.model_folder import SavedModel
from surefoot.tasks.seq2seq import factory, hf_models
from surefoot.tasks.seq2seq.data_format import encode
from surefoot.tasks.seq2seq.decoding.int8 import DECODING
from surefoot.tasks.seq2seq.presets import LSTM_TYPE
from surefoot.tasks.seq2seq.translator import Translator
from surefoot.utils.files import delete, read_json, write_json

FORMAT = 1
_NORMS = {"bart": (False, True), "mbart": (True, True), "pegasus": (True, False)}
"""Whether a norm comes before each block, and whether one follows the embeddings."""
_PROBES = "a man is here .", "Two of the dogs ran to 12 red houses, and one stayed."


def write(saved: SavedModel, folder: Path, int8: bool = False) -> ExportResult:
    """Save and convert the model, and check that CTranslate2's scores agree in fp32."""
    model = factory.load_as_stored(str(saved.folder)).eval()  # so that a repair for fp16 stays in
    if model.network.config.model_type == LSTM_TYPE:
        raise InputError("CTranslate2 has no recurrent models. Use --format safetensors.")
    task: Any = saved.task_config.create()
    beam, limits = task.decoding(model, saved.spec)
    probes = [(ids, _log_probabilities(model, ids)) for ids in _probes(model)]
    _adapt_for_converter(model.network, model.tokenizer)
    hf_models.save(model.network, model.tokenizer, folder)

    converted = _convert(model, folder, None)
    starts = read_json(converted / "config.json")["decoder_start_token"]
    start = [] if starts else [_decoder_start_id(model.network)]  # mBART is told where to start
    translator = ctranslate2.Translator(str(converted), intra_threads=torch.get_num_threads())
    names, pairs = model.tokenizer.convert_ids_to_tokens, []
    for ids, ours in probes:
        (scored,) = translator.score_batch([names(ids)], [names(start + ids[:-1])])
        pairs.append((ours, np.array(scored.log_probs)))
    difference = check_agreement(pairs, "CTranslate2")
    del translator

    converted = _convert(model, folder, "int8") if int8 else converted
    for file in converted.iterdir():
        if file.name == "config.json":  # each library ignores the other's keys
            write_json(folder / file.name, read_json(file) | read_json(folder / file.name))
        else:
            file.rename(folder / file.name)
    delete(converted)
    write_json(folder / DECODING, _decoding(model, beam, limits, start))
    spec = saved.spec | ({INT8: True} if int8 else {})
    about = {"task": "seq2seq", "arguments": dict(saved.task_config.arguments), "spec": spec}
    return ExportResult(about, [], difference)


def _convert(model: Translator, folder: Path, quantization: str | None) -> Path:
    """Convert the model in `folder` into a subfolder, and return that."""
    converted = folder / ".converted"
    try:
        TransformersConverter(str(folder)).convert(str(converted), None, quantization, force=True)
    except (ValueError, KeyError, AttributeError, NotImplementedError) as error:
        raise InputError(
            f"CTranslate2's converter refuses this {model.network.config.model_type} model: "
            f"{str(error).partition(' (supported')[0]:.200}. Use --format safetensors."
        ) from error
    return converted


def _decoder_start_id(network: Any) -> int:
    start: int | None = network.generation_config.decoder_start_token_id
    return network.config.decoder_start_token_id if start is None else start


def _probes(model: Translator) -> list[list[int]]:
    """Return token ids to score as both source and target, each ending in EOS as in CTranslate2."""
    rows, end = encode(model.tokenizer, list(_PROBES)), model.tokenizer.eos_token_id
    return [[*row[:-1][: model.longest_output(32) - 1], end] for row in rows]


@torch.no_grad()
def _log_probabilities(model: Translator, ids: list[int]) -> NDArray[np.float32]:
    previous = torch.tensor([[_decoder_start_id(model.network), *ids[:-1]]])
    logits = model.network(input_ids=torch.tensor([ids]), decoder_input_ids=previous).logits[0]
    if model.network.config.model_type == "marian":  # the converter drops <pad>
        logits = logits[:, :-1]
    return np.asarray(logits.log_softmax(1).numpy()[range(len(ids)), ids])


@torch.no_grad()
def _adapt_for_converter(network: Any, tokenizer: Any) -> None:
    """Change the config, tokenizer and weights in place to meet the converter's assumptions."""
    config, start = network.config, _decoder_start_id(network)
    if config.model_type in _NORMS:  # the converter reads these, and configs seldom have them
        config.normalize_before, config.normalize_embedding = _NORMS[config.model_type]
    rows = len(network.get_input_embeddings().weight)
    special = [f"<spare_{row}>" for row in range(len(tokenizer), rows)]  # each row needs a name
    if hasattr(tokenizer, "num_madeup_words"):  # M2M100's spare rows, which the converter names
        special = []
    if config.model_type == "mbart" and tokenizer.bos_token is None:  # CTranslate2 must have one
        tokenizer.bos_token = tokenizer.cls_token
    if config.model_type == "pegasus" and start != tokenizer.pad_token_id:
        special.append(tokenizer.pad_token)  # the converter starts decoding from <pad>
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(start)
    if special:
        known = [one for one in tokenizer.all_special_tokens if one not in special]
        tokenizer.add_special_tokens({"additional_special_tokens": known + special})
    if config.model_type == "marian":
        if (start, tokenizer.convert_ids_to_tokens(start)) != (rows - 1, "<pad>"):
            raise InputError(
                "CTranslate2 takes a Marian model only if <pad> is its last token, which a change "
                "of vocabulary undoes. Use --format safetensors."
            )
        # CTranslate2 starts from a zero embedding, but fine-tuning changes that tied row.
        decoder = network.get_decoder()
        row = decoder.embed_tokens.weight[start]
        decoder.embed_positions.weight[0] += decoder.embed_scale * row
        row.zero_()


def _decoding(
    model: Translator, beam: int | None, limits: tuple[int, int], start: list[int]
) -> dict[str, Any]:
    """Return the decoding settings of `predict`, as arguments for `translate_batch`."""
    prefix, (longest_source, longest_target) = model.prefix, limits
    config, names = model.network.generation_config, model.tokenizer.convert_ids_to_tokens
    forced = [] if config.forced_bos_token_id is None else [config.forced_bos_token_id]
    banned = [*(config.bad_words_ids or ()), *([one] for one in config.suppress_tokens or ())]
    if model.network.config.model_type == "marian":
        banned = [ids for ids in banned if model.tokenizer.pad_token_id not in ids]
    options = {
        "beam_size": beam or config.num_beams or 1,
        "length_penalty": 1 if config.length_penalty is None else config.length_penalty,
        "repetition_penalty": config.repetition_penalty or 1,
        "no_repeat_ngram_size": config.no_repeat_ngram_size or 0,
        "suppress_sequences": list(map(names, banned)),
        "max_input_length": model.within_positions(longest_source),
        "min_decoding_length": config.min_new_tokens or max(0, (config.min_length or 0) - 1),
        "max_decoding_length": model.longest_output(longest_target),
    }
    first = names(start + forced)
    return {"format": FORMAT, "source_prefix": prefix, "target_prefix": first, "options": options}
