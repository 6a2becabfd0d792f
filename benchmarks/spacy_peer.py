"""spaCy as its documentation sets it up for CPUs: `init config -l xx -p ner -o efficiency`."""

import subprocess
import sys
from pathlib import Path


def config(folder: Path) -> Path:
    path = folder / "efficiency.cfg"
    if not path.exists():
        options = ["-l", "xx", "-p", "ner", "-o", "efficiency"]
        command = [sys.executable, "-m", "spacy", "init", "config", path, *options]
        subprocess.run(command, check=True, capture_output=True)
    return path


def train_command(folder: Path, train: Path, dev: Path, out: Path, **overrides) -> list:
    """`spacy train`, on the corpus's own tokens so that both tools solve the same problem."""
    overrides = {
        "paths.train": train,
        "paths.dev": dev,
        "corpora.train.gold_preproc": "true",
        "corpora.dev.gold_preproc": "true",
        **overrides,
    }
    flags = [part for key, value in overrides.items() for part in (f"--{key}", str(value))]
    return [sys.executable, "-m", "spacy", "train", config(folder), "--output", out, *flags]


def write_docs(rows, path: Path) -> None:
    from spacy.tokens import Doc, DocBin
    from spacy.vocab import Vocab

    vocab = Vocab()
    DocBin(docs=(Doc(vocab, words=tokens, ents=tags) for tokens, tags in rows)).to_disk(path)


def tag(model: Path, sentences: list[list[str]]) -> list[list[str]]:
    import spacy
    from spacy.tokens import Doc

    nlp = spacy.load(model)
    return [
        [f"{token.ent_iob_}-{token.ent_type_}" if token.ent_type_ else "O" for token in doc]
        for doc in nlp.pipe(Doc(nlp.vocab, words=words) for words in sentences)
    ]
