# SHIM: the whole file
# ruff: noqa
# mypy: ignore-errors
from array import array
from itertools import accumulate
from types import SimpleNamespace

from minilora.data.files import HELD_OUT, TO_SCORE


def new():
    from minilora.run import data

    return data


class OldExamples:
    def __init__(self, examples):
        self.new = examples
        self.texts = records = examples.records
        self.counts, self.shared = examples.counts, examples.shared
        self.group_count = len(examples)
        self.group_bounds = [0, *accumulate(map(len, examples.groups))]
        self.prompt_lengths = [record.prompt_length for record in records]
        self.lengths, self.group = examples.lengths, examples.__getitem__
        self.fingerprint, self.row_fingerprint = examples.fingerprint, examples.row_fingerprint

    ids = property(lambda self: [n for record in self.texts for n in record.ids])
    trained = property(lambda self: b"".join(record.trained for record in self.texts))
    digests = property(lambda self: self.new.token_hashes())
    row_digests = property(lambda self: self.new.row_hashes())

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return self.texts[index].example

    def group_lengths(self):
        return [sum(len(record.ids) for record in group) for group in self.new.groups]

    def subset(self, groups):
        return OldExamples(self.new.subset(groups))


def objective_of(config, grouping):
    method = grouping.rows or grouping.reason_to_skip
    return method.__self__ if method and config.objective != "dpo" else None


def open_training_files(config, grouping):
    return new().open_training_files(config, objective_of(config, grouping))


def open_held_out_files(config, grouping):
    return new().open_files(config, objective_of(config, grouping), HELD_OUT)


def open_evaluation_files(config, grouping):
    return new().open_files(config, objective_of(config, grouping), TO_SCORE)


def open_prompt_files(config):
    return new().open_files(config, answers=False)


def examples_from(sources, description, max_rows=None, keeps_text=False):
    if not hasattr(sources[0], "shape"):
        return new().encode_rows(sources[0], description)
    return OldExamples(new().examples_from(sources, description, max_rows, keeps_text))


class Split(tuple):
    whole, training, held_out = (property(lambda self, n=n: self[n]) for n in range(3))


def read_split(files, description, keeps_text=False):
    return Split(map(OldExamples, new().read_split(files, description, keeps_text)))


def seed_of_split(config):
    return new().seed_of_split(config)


def check_token(number, description):
    new().check_ids([number], description)


def reading_of(config, answers=True):
    return new().reading_of(config, answers=answers)
