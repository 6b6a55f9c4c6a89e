"""An encoder of predictable bytes, and a progress that remembers."""

from contextlib import contextmanager

from ktctl.model import Source
from ktctl.progress import Progress, Stage
from ktctl.weights.recipe import Part, Recipe

SOURCE = Source("owner/tiny", identity="first")


def content(name, size=1000):
    return (name.encode() * size)[:size]


class PatternEncoder:
    def __init__(self, names=("a.bin", "b.bin", "c.bin"), method="int4", intermediate=(), halfway=None):
        """`halfway` is called with each part's name and path when half of it is on disk."""
        self.recipe = Recipe("test", method)
        self.names, self.intermediate, self.halfway, self.written = names, intermediate, halfway, []

    def parts(self):
        return [Part(name, 1000, name in self.intermediate) for name in self.names]

    def write(self, part, path, stage):
        path.write_bytes(content(part.name, 500))
        stage.advance(500)
        if self.halfway:
            self.halfway(part.name, path)
        path.write_bytes(content(part.name))
        self.written.append(part.name)


class RecordedStage(Stage):
    def __init__(self, title, total, done):
        self.title, self.total, self.began_at, self.amounts = title, total, done, []

    def advance(self, amount=1):
        self.amounts.append(amount)

    @property
    def done(self):
        return self.began_at + sum(self.amounts)


class Recorder(Progress):
    def __init__(self, agree=True):
        self.agree, self.stages, self.questions = agree, [], []

    @contextmanager
    def stage(self, title, *, total=None, done=0, unit="bytes"):
        self.stages.append(RecordedStage(title, total, done))
        yield self.stages[-1]

    def confirm(self, question):
        self.questions.append(question)
        return self.agree
