# SHIM: the whole file
# ruff: noqa
# mypy: ignore-errors
from minilora.data import examples
from minilora.data.examples import Question


def question_of(example, record, form, max_length):
    return examples.question_of(record, form, max_length)
