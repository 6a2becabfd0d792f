"""Build and read vocabularies of units.

A vocabulary is JSON: its `kind` ("characters", "words", or "pieces" for subwords), its `tokens`,
the index of the `blank`, and for subwords an optional `sentencepiece` model in base64. ▁ stands for
a space.
"""

import base64
import re
from pathlib import Path

from surefoot.data.formats import text as lines
from surefoot.data.paths import on_disk_spelling
from surefoot.errors import InputError, require
from surefoot.tasks.speech.text.tokenizer import SPECIAL, processor
from surefoot.tasks.speech.text.tokenizer import Units as Units
from surefoot.tasks.speech.text.tokenizer import tidy as tidy
from surefoot.tasks.vocab import build as building
from surefoot.tasks.vocab import files
from surefoot.tasks.vocab.files import SPACE
from surefoot.tasks.vocab.files import Vocabulary as Vocabulary

KINDS = ("bpe", "characters", "words")
_DEFAULT_BPE_SIZE = 500
_BLANK = re.compile(r"<(blk|blank|eps|pad)>|\[PAD\]")


def build(kind: str, size: int | None, texts: building.Texts) -> Vocabulary:
    """Build a vocabulary of one of `KINDS` from the training transcripts."""
    if next(iter(texts()), None) is None:  # reading the files will say why
        return _with_blank("characters", [])
    if kind == "bpe":
        require("sentencepiece", "speech", "Building BPE units")
        model = building.sentencepiece(texts, building.Limits(size or _DEFAULT_BPE_SIZE), kind)
        return _from_sentencepiece(model, Path("The vocabulary"))
    found = building.frequent(texts, kind, building.Limits(size))
    return _with_blank(kind, [files.UNKNOWN, *sorted(filter(files.is_real, found))])


def read(path: Path) -> Vocabulary:
    """Read a SentencePiece model, icefall's tokens.txt, or DeepSpeech's alphabet.txt."""
    if not (path := Path(on_disk_spelling(str(path)))).is_file():
        raise InputError(f"options.units is {path}. Give {', '.join(KINDS)} or a file of units.")
    if content := files.sentencepiece_in(path):
        return _from_sentencepiece(content, path)
    every = lines.split_lines(lines.read(path, lines.MAX_RECORD_CHARACTERS))
    entries = {number: line for number, line in enumerate(every, 1) if line}
    if not any(line.strip() for line in entries.values()):
        raise InputError(f"{path} has no units. Write one on each line.")
    if re.fullmatch(r"\S+\s+\d+\s*", next(iter(entries.values()))):
        return _from_table(entries, path)
    return _from_alphabet(entries, path)


def of_tokenizer(ids: dict[str, int], size: int, blank: int) -> Vocabulary:
    """Convert a Hugging Face CTC vocabulary, where "|" separates words, padded to `size`."""
    names = {n: SPACE if token in ("|", " ") else token for token, n in ids.items()}
    tokens = [names.get(n, f"<unused{n}>") for n in range(size)]
    return {"kind": _kind_of(tokens), "tokens": tokens, "blank": blank}


def _from_table(entries: dict[int, str], path: Path) -> Vocabulary:
    names: dict[int, str] = {}
    for number, line in entries.items():
        match = re.fullmatch(r"(\S*)\s+(\d{1,9})\s*", line)
        if not line.strip() or (match and re.fullmatch(r"#\d+", match[1])):
            continue  # #0 and its like belong to decoding graphs
        if not match or int(match[2]) in names:
            raise InputError(f"{path}:{number}: write a token and then an id of its own.")
        names[int(match[2])] = SPACE if match[1] in ("", "<space>") else match[1]
    if sorted(names) != list(range(len(names))):
        raise InputError(f"{path}: the ids have gaps. Number the tokens from 0.")
    tokens = [names[n] for n in range(len(names))]
    vocabulary = _with_blank(_kind_of(tokens), tokens)
    if (beside := path.with_name("bpe.model")).is_file() and beside != path:
        with_model = read(beside)  # it tokenizes as in training
        return with_model if with_model["tokens"] == vocabulary["tokens"] else vocabulary
    return vocabulary


def _from_alphabet(entries: dict[int, str], path: Path) -> Vocabulary:
    tokens = []
    for number, line in entries.items():
        if not line.startswith("#"):
            tokens.append(tidy(line.replace("\\#", "#")) or SPACE)
            if len(tokens[-1]) > 1:
                raise InputError(
                    f"{path}:{number}: {line!r:.40} is not one character. Write one on each line, "
                    "or a token and its id on each."
                )
    return _with_blank("characters", list(dict.fromkeys(tokens)))


def _from_sentencepiece(content: bytes, path: Path) -> Vocabulary:
    try:
        tokenizer = processor(content)
    except RuntimeError as error:
        raise InputError(f"{path} is a damaged SentencePiece model. Copy it again.") from error
    tokens = [tokenizer.id_to_piece(n) for n in range(tokenizer.get_piece_size())]
    return _with_blank("pieces", tokens) | {"sentencepiece": base64.b64encode(content).decode()}


def _with_blank(kind: str, tokens: list[str]) -> Vocabulary:
    """Return a vocabulary whose first token is the blank, adding one if needed."""
    has_blank = tokens and _BLANK.fullmatch(tokens[0])
    return {"kind": kind, "tokens": tokens if has_blank else ["<blk>", *tokens], "blank": 0}


def _kind_of(tokens: list[str]) -> str:
    longer = [token for token in tokens if len(token) > 1 and not SPECIAL.fullmatch(token)]
    if any(token.startswith(SPACE) for token in longer):
        return "pieces"
    return "words" if longer and SPACE not in tokens else "characters"
