"""Matches single-array files to a model's inputs, and groups them into samples."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from onnxcc.base.errors import InputError, quote
from onnxcc.tools.data import formats
from onnxcc.tools.data.discovery import Note, natural_order, some

Files = dict[str, Path]
"""One sample's files, by input name."""


class Label(NamedTuple):
    """The input that a file is named after. The rest of its path identifies its sample."""

    input: str
    sample: str
    exact: bool


def _words(text: str) -> str:
    """The runs of letters and of digits, in lower case, with a space on both sides of each."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
    return " " + " ".join(re.findall(r"[^\W\d_]+|\d+", text)) + " "


def label(path: Path, names: Collection[str]) -> Label | None:
    """The input that a file is for, judging by its tensor's name, its own name or its folder's."""
    own = formats.read_pb(path)[0] if path.suffix.lower() == ".pb" else ""
    if path.stem in names and own not in names:
        return Label(path.stem, f"{path.parent} ", exact=True)
    # A name that is only a number would be found among the numbers of samples.
    spelled = [(_words(name), name) for name in names if re.search(r"[^\W\d_]", name)]
    stem, found = _words(path.stem), None
    if within := [pair for pair in spelled if pair[0] in stem]:
        words, name = max(within, key=lambda pair: len(pair[0]))
        if all(other in words and (other != words or same == name) for other, same in within):
            found = Label(name, f"{path.parent}{stem.replace(words, ' ', 1)}", exact=False)
    if own in names:
        return Label(own, found.sample if found else f"{path.parent} ", exact=True)
    for words, name in spelled:
        if not found and words == _words(path.parent.name):
            found = Label(name, f"{path.parent.parent}{stem}", exact=False)
    return found


def match(
    paths: Sequence[Path], names: Sequence[str], optional: Collection[str], listed: bool, note: Note
) -> list[Files]:
    """Divide files into samples. `listed` says that the user chose their order."""
    if len(names) == 1:
        return [{names[0]: path} for path in paths]
    labels = {path: each for path in paths if (each := label(path, names))}
    required = [name for name in names if name not in optional]
    nameless = [path for path in paths if path not in labels]
    all_named = bool(labels) and {each.input for each in labels.values()} >= set(required)
    if all_named and not (listed and nameless):
        if nameless:
            note(f"files that name no input are not used: {some(nameless)}")
        if samples := _by_name([path for path in paths if path in labels], labels, required):
            return samples
        if not listed:
            raise _ambiguous(paths, names, "their names do not give each sample one file per input")
    if not listed and len(paths) > 1 and not _numbered(paths, labels, len(names)):
        raise _ambiguous(nameless or paths, names, "they are not named after the inputs")
    samples = []
    for start in range(0, len(paths), len(names)):
        files = paths[start : start + len(names)]
        if all_named and len({path in labels for path in files}) > 1:
            raise _ambiguous(files, names, "only some of them are named after an input")
        samples.append(_by_position(files, labels, names, all_named))
    if not listed and not labels:
        pairs = (f"{quote(path.name)} for {quote(name)}" for name, path in samples[0].items())
        note(f"the files are taken in turn: {', '.join(pairs)}")
    return samples


def _by_name(paths: Sequence[Path], labels: dict[Path, Label], required: list[str]) -> list[Files]:
    """The samples of files that all name an input, or none if they do not pair up."""
    inputs = [labels[path].input for path in paths]
    counts = Counter(inputs)
    shared = {name: path for name, path in zip(inputs, paths) if counts[name] == 1}
    if len(shared) == len(paths):
        return [shared]
    # A lone file with no sample's number in its name, such as gain.npy, serves every sample.
    shared = {name: path for name, path in shared.items() if labels[path].exact}
    samples: dict[str, Files] = {}
    for name, path in zip(inputs, paths):
        if name not in shared:
            files = samples.setdefault(labels[path].sample, dict(shared))
            if name in files:
                return []
            files[name] = path
    if any(name not in files for files in samples.values() for name in required):
        return []
    return [samples[key] for key in sorted(samples, key=natural_order)]


def _numbered(paths: Sequence[Path], labels: dict[Path, Label], inputs: int) -> bool:
    """Whether the files are numbered in input order: a sample's differ only in a last number."""
    if all(each.exact for each in labels.values()) and len(paths) - len(labels) == 1:
        return len(paths) <= inputs  # One file and one input are left over.
    prefixes = [re.sub(r"\d+(?=\D*$)", "", str(path.with_suffix(""))) for path in paths]
    runs = [set(prefixes[start : start + inputs]) for start in range(0, len(paths), inputs)]
    return (
        not labels
        and all(len(run) == 1 for run in runs)
        and len(set(prefixes)) in (1, len(runs))
        and len({re.sub(r"\d+", "", prefix) for prefix in prefixes}) == 1
    )


def _by_position(
    paths: Sequence[Path], labels: dict[Path, Label], names: Sequence[str], trusted: bool
) -> Files:
    """Assign one sample's files: each to the input that it names, or else to the next one."""
    named = {path: labels[path] for path in paths if path in labels}
    sure = {path: each.input for path, each in named.items() if each.exact or trusted}
    files = {name: path for path, name in sure.items()}
    if trusted and len(files) < len(sure):
        raise _ambiguous(paths, names, "two of them name the same input")
    rest = [path for path in paths if path not in files.values()]
    files |= zip([name for name in names if name not in files], rest)
    for name, path in files.items():
        hinted = named[path].input if path in named else name
        holder = named.get(files.get(hinted, path))
        if hinted != name and not (holder and holder.input == hinted):
            raise _ambiguous(paths, names, f"{quote(path.name)} stands where {quote(name)} is due")
    return files


def _ambiguous(paths: Sequence[Path], names: Sequence[str], cause: str) -> InputError:
    return InputError(
        f"cannot tell which of the inputs {', '.join(map(quote, names))} the files {some(paths)} "
        f"are for: {cause}. Give NAME=FILE or NAME=FOLDER for each input, or name the files like "
        f"{quote(f'0_{names[0]}.npy')}."
    )
