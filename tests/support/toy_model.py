"""A stand-in for a paged model, whose logits change if any cached value is wrong."""

import zlib

import numpy as np

VOCABULARY = 4
_UNSET = 0


def logits_after(tokens, first_position=0):
    """By plain recomputation."""
    values = []
    for at, token in enumerate(tokens):
        values.append(_value(values, token, first_position + at))
    return _logits(values)


def _value(before, token, position):
    return zlib.crc32(np.array([*before, token, position], np.uint32).tobytes())


def _logits(values):
    return np.random.default_rng(values[-1]).standard_normal(VOCABULARY, np.float32)


class ToyModel:
    def __init__(self, block_count, block_tokens=4):
        self.block_count, self.block_tokens = block_count, block_tokens
        self.part_sizes = [4 * block_tokens]
        self.steps = []
        """How many tokens each ran."""
        self._blocks = np.full((block_count, block_tokens), _UNSET, np.uint32)

    def run(self, spans):
        self.steps.append(sum(len(span.tokens) for span in spans))
        rows = []
        for span in spans:
            values = self._blocks[span.blocks].ravel()[: span.start].tolist()
            for at, token in enumerate(span.tokens, span.start):
                values.append(_value(values, token, span.first_position + at))
                block, slot = divmod(at, self.block_tokens)
                self._blocks[span.blocks[block], slot] = values[-1]
                if at >= span.start + len(span.tokens) - span.num_logits:
                    rows.append(_logits(values))
        return np.array(rows, np.float32).reshape(-1, VOCABULARY)

    def clear(self, block):
        self._blocks[block] = _UNSET

    def copy(self, source, target):
        self._blocks[target] = self._blocks[source]

    def read(self, blocks):
        yield [memoryview(self._blocks[block].tobytes()) for block in blocks]

    def write(self, block, parts):
        self._blocks[block] = np.frombuffer(parts[0], np.uint32)

    def erase(self, block):
        self.clear(block)
