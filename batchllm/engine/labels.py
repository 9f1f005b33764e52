"""Find the likeliest label, running the model on as few of the labels' tokens as that takes.

A label's probability is that of the model writing all of its own tokens, and ending the word there.
It counts in full if that end is at least as likely as not, so `French` loses nothing to a chance of
`Frenchman`. Only where a longer label starts with it is the end's exact probability taken.
"""

import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchllm.engine.llama.context import Floats
from batchllm.engine.llama.vocabulary import Vocabulary, ends_a_word

Path = tuple[int, ...]
# These stand in a path for all the tokens that lead to no longer label.
_END_OF_WORD, _ANY_OTHER = -1, -2
_COMPLETE = -1
_SMALLEST = 1e-45  # of a float32


class _Node(NamedTuple):
    """The start of some paths, which are neighbours in sorted order."""

    prefix: Path
    paths: slice
    tokens: NDArray[np.intp]  # each one's next
    following: NDArray[np.intp]  # and the node to which that leads


class LabelTree:
    def __init__(self, spellings: list[tuple[str, int]], vocabulary: Vocabulary) -> None:
        own = [(tuple(vocabulary.tokenize_within(text)), label) for text, label in spellings]
        words = {
            path for (path, _), (text, _) in zip(own, spellings, strict=True) if _is_open(text)
        }
        paths = sorted(
            _with_endings(own, words, lambda token: ends_a_word(vocabulary.piece(token)))
        )
        self.vocabulary = vocabulary
        self.paths = [path for path, _ in paths]
        self.labels = np.array([label for _, label in paths])
        self.depth = max(map(len, self.paths))
        members: dict[Path, list[int]] = {}
        for index, path in enumerate(self.paths):
            for length in range(len(path)):
                members.setdefault(path[:length], []).append(index)
        numbers = {prefix: number for number, prefix in enumerate(members)}
        self.nodes: list[_Node] = []
        for prefix, indices in members.items():
            longer = [self.paths[index][: len(prefix) + 1] for index in indices]
            tokens = np.array([path[-1] for path in longer])
            following = np.array([numbers.get(path, _COMPLETE) for path in longer])
            self.nodes.append(_Node(prefix, slice(indices[0], indices[-1] + 1), tokens, following))
        self._own = set(own)
        # Labels of one token each seldom need a second look, unless all are to be scored.
        self.is_flat = all(len(path) == 1 for path, _ in own)

    def backtracks(self, margin: float) -> bool:
        return self.depth > 1 and (margin > 0 or not self.is_flat)

    def spelling(self, index: int) -> Path:
        """The label's own tokens at the start of a path."""
        path = self.paths[index]
        while (path, self.labels[index]) not in self._own:
            path = path[:-1]
        return path


def _is_open(text: str) -> bool:
    """Whether more letters would make it another word. Chinese and Thai have no spaces to tell."""
    last = text[-1]
    has_spaces = unicodedata.east_asian_width(last) != "W" and not "\u0e00" <= last <= "\u0eff"
    return last.isalnum() and has_spaces


def _with_endings(
    own: list[tuple[Path, int]], words: set[Path], is_a_break: Callable[[int], bool]
) -> list[tuple[Path, int]]:
    """Text counts for the longest label that it starts with: `1.` for 1, even beside 1.5."""
    labels = dict(own)
    inner = {path[:length] for path in labels for length in range(1, len(path))}
    ended = inner | words
    paths = [((*path, _END_OF_WORD) if path in ended else path, label) for path, label in own]
    for prefix in inner - labels.keys():
        ends = (n for n in reversed(range(len(prefix))) if prefix[:n] in labels)
        if length := next((n for n in ends if is_a_break(prefix[n])), 0):
            paths.append(((*prefix, _ANY_OTHER), labels[prefix[:length]]))
    return paths


def _within(indices: NDArray[np.intp], paths: slice) -> NDArray[np.bool_]:
    return np.asarray((indices >= paths.start) & (indices < paths.stop))


class LabelSearch:
    """Branch and bound: the probability of a path's start is a bound on that of the whole path."""

    def __init__(self, tree: LabelTree, margin: float) -> None:
        """A label is given up once its log probability is sure to be `margin` below the best."""
        self._tree, self._margin = tree, margin
        self._bounds = np.zeros(len(tree.paths))
        self._next_nodes = np.zeros(len(tree.paths), np.intp)
        self._trail = [tree.nodes[0]]

    def read(self, logits: Floats) -> Path | None:
        """Take the output after the last prefix. Returns the next prefix to run, if any."""
        node = self._trail[-1]
        largest = float(logits.max())
        odds = np.exp(logits - largest)
        logprobs, total = (
            logits[node.tokens].astype(np.float64),
            largest + np.log(float(odds.sum())),
        )
        if (stand_in := node.tokens[0]) < 0:  # it sorts first
            odds[node.tokens[node.tokens >= 0]] = 0
            enders = self._tree.vocabulary.word_enders
            share = odds @ enders if stand_in == _END_OF_WORD else odds.sum()
            logprobs[node.tokens < 0] = largest + np.log(max(float(share), _SMALLEST))
        logprobs -= total
        if node.tokens[-1] == _END_OF_WORD:  # no longer label goes on from here
            logprobs = np.minimum(0, logprobs + np.log(2))
        self._bounds[node.paths] += logprobs
        self._next_nodes[node.paths] = node.following

        is_open = self._next_nodes != _COMPLETE
        at_most = self._by_label(self._bounds)
        can_win = at_most + self._margin >= self.at_least().max()
        worth_running = np.flatnonzero(is_open & can_win[self._tree.labels])
        is_decided = can_win.sum() == 1 and not self._margin and not is_open.all()
        if is_decided or not len(worth_running):
            return None
        # The likeliest start rules most others out. Where few can be, depth first repeats no token.
        while self._margin and not _within(worth_running, self._trail[-1].paths).any():
            self._trail.pop()
        if self._margin:
            worth_running = worth_running[_within(worth_running, self._trail[-1].paths)]
        best = worth_running[self._bounds[worth_running].argmax()]
        self._trail.append(self._tree.nodes[int(self._next_nodes[best])])
        return self._trail[-1].prefix

    def add_bias(self, bias: dict[int, float]) -> None:
        """Once all paths are complete. Each gains the biases of its label's own tokens."""
        for index in range(len(self._bounds)):
            self._bounds[index] += sum(bias.get(token, 0) for token in self._tree.spelling(index))

    def at_least(self) -> NDArray[np.float64]:
        """Each label's log probability, over those of its paths that are complete."""
        return self._by_label(np.where(self._next_nodes == _COMPLETE, self._bounds, -np.inf))

    def total(self) -> float:
        """The log probability of all labels together, or more if some were given up."""
        is_complete = self._next_nodes == _COMPLETE
        # The paths that wait at one node share its probability.
        is_first = np.diff(self._next_nodes, prepend=_COMPLETE) != 0
        return float(np.logaddexp.reduce(self._bounds[is_complete | is_first]))

    def tokens_of(self, label: int) -> Path:
        """Its likeliest spelling."""
        found = np.flatnonzero((self._tree.labels == label) & (self._next_nodes == _COMPLETE))
        return self._tree.spelling(found[self._bounds[found].argmax()])

    def _by_label(self, logprobs: NDArray[np.float64]) -> NDArray[np.float64]:
        totals = np.full(self._tree.labels.max() + 1, -np.inf)
        np.logaddexp.at(totals, self._tree.labels, logprobs)
        return totals
