"""Splits what a model writes, piece by piece, into its thoughts and its answer."""

import codecs
import re

from batchllm.engine.replies.format import Phase, ReplyFormat, squeezed

_MAX_HEADER_BYTES = 120
_MAX_BLANK_BYTES = 4


class ReplyReader:
    def __init__(
        self, form: ReplyFormat, phase: Phase, stops: tuple[str, ...], continues: bool = False
    ) -> None:
        """`continues` says that the prompt holds the start of the answer."""
        self.phase, self.ended = phase, False
        self.has_thought = phase is Phase.THINKING
        self.may_think = bool(form.closing)
        self._form, self._stops = form, [stop.encode() for stop in stops]
        self._thoughts: list[str] = []
        self._text = bytearray()  # of the current phase
        self._visible = bytearray()  # a header without its control tokens, in case it is none
        self._has_begun = False
        self._is_aside = False  # a message for the user that may or may not be the last
        # Its thoughts were closed for it. If it thinks on, its own closer ends them.
        self._was_interrupted = phase is Phase.GAP and not form.header.strip()
        self._trims = form.expected and not continues
        endings = (form.ending, form.closer if form.header_end else "")
        self._endings = [ending.encode() for ending in endings if ending]
        self._closers = [closer.encode() for closer in (form.closer, form.other_closer) if closer]

    @property
    def in_a_header(self) -> bool:
        return self.phase in (Phase.START, Phase.GAP)

    @property
    def owes_an_answer(self) -> bool:
        """It has thought, and then written nothing but markers and space."""
        is_blank = self.phase is not Phase.THINKING and not self._text.strip()
        return self.has_thought and is_blank and not self._is_aside

    @property
    def answer(self) -> str:
        is_blank = self._trims and not self._has_begun
        return _decode(self._text) if self.phase is Phase.ANSWERING and not is_blank else ""

    @property
    def reasoning(self) -> str | None:
        unfinished = [_decode(self._text).strip()] if self.phase is Phase.THINKING else []
        return "\n\n".join(filter(None, self._thoughts + unfinished)) if self.has_thought else None

    def add(self, piece: bytes, is_control: bool = False) -> None:
        if self.in_a_header and not is_control:
            self._visible += piece
        if is_control and not self._is_a_marker(piece):
            return
        self._text += piece
        if self.phase is Phase.THINKING:
            self._read_thoughts(len(piece))
        elif self.phase is Phase.ANSWERING:
            self._read_answer(len(piece))
        else:
            self._read_header()

    def belongs_to_a_header(self, piece: bytes) -> bool:
        """Under a constraint, only such a piece may come before the answer."""
        text = bytes(self._text + piece)
        if text.isspace():
            return self._trims and len(text) <= _MAX_BLANK_BYTES
        if self.phase is Phase.GAP or not piece:
            return False
        written = _squeezed(text)
        if self._form.header_end:
            return written[:1] == _squeezed(self._form.direct.encode())[:1] and self._may_go_on(
                text
            )
        return any(h.startswith(written) or written.startswith(h) for h, _ in self._headers())

    def rest_of_the_header(self) -> str:
        """What the model has yet to write of the known way from its closer to its answer."""
        return self._form.header.removeprefix(_decode(self._text))

    def close_thoughts(self) -> None:
        """For good. The caller writes the markers."""
        if self.phase is Phase.THINKING:
            self._note_thoughts(self._text)
            self._was_interrupted = not self._form.header.strip()
        self.may_think = False
        self._enter(Phase.ANSWERING if self._form.header or self._form.direct else Phase.GAP)

    def begin_answer(self) -> None:
        self._enter(Phase.ANSWERING)

    def begin_exact_answer(self) -> None:
        """A constraint decides on every character, and on the end."""
        self._enter(Phase.ANSWERING)
        self._trims, self._was_interrupted, self._endings = False, False, []

    def finish(self) -> None:
        """The model writes no more, so what might have become something else is the answer."""
        if self._is_aside:
            said = self._text if self.phase is Phase.THINKING else self._thoughts.pop().encode()
            self.has_thought = any(self._thoughts)
            self._enter(Phase.ANSWERING, bytes(said))
        elif self.in_a_header:
            self._answer_has_no_header()

    @property
    def has_an_answer(self) -> bool:
        """Whether the model may stop here."""
        if self.phase is Phase.GAP:
            return self._is_aside or not self._form.header_end
        return self._is_aside or self.phase is not Phase.THINKING

    def _is_a_marker(self, piece: bytes) -> bool:
        form = self._form
        if self.in_a_header:
            return piece in f"{form.opening} {form.closing} {form.direct}".encode()
        watched = self._closers if self.phase is Phase.THINKING or self._was_interrupted else []
        watched = watched + self._endings * (self.phase is Phase.ANSWERING)
        return any(piece in marker for marker in watched)

    def _enter(self, phase: Phase, text: bytes = b"") -> None:
        self.phase, self._text, self._visible = phase, bytearray(), bytearray()
        self._has_begun = False
        self.has_thought |= phase is Phase.THINKING
        self._is_aside &= phase is Phase.GAP
        self._trims |= self.has_thought
        if text:
            self.add(text)

    def _headers(self) -> list[tuple[bytes, Phase]]:
        """What may stand here, and to which phase it leads."""
        form = self._form
        headers = [(form.opening if self.may_think else "", Phase.THINKING)]
        if self.phase is Phase.GAP:
            # Kimi's closer goes on with the word that is also its opener.
            headers = [] if form.header.startswith(form.opening) else headers
            headers.append((form.header, Phase.ANSWERING))
            # The same message header as before the answer may come before more thoughts.
            if form.direct and self.may_think:
                headers.append(
                    (form.header.removesuffix(form.direct) + form.opening, Phase.THINKING)
                )
        else:
            headers += [(form.direct, Phase.ANSWERING), (form.closer, Phase.GAP)]
        return [(squeezed(text).encode(), phase) for text, phase in headers if text.strip()]

    def _read_header(self) -> None:
        if self._form.header_end:
            return self._read_message_header()
        written, headers = _squeezed(self._text), self._headers()
        for header, phase in headers:
            if written.startswith(header):
                spaced = rb"\s*" + rb"\s*".join(re.escape(bytes([byte])) for byte in header)
                return self._enter(phase, re.sub(spaced, b"", self._text, count=1))
        may_be_one = any(header.startswith(written) for header, _ in headers)
        return None if (may_be_one if written else self._trims) else self._answer_has_no_header()

    def _read_message_header(self) -> None:
        """Such a header may name any channel, recipient and type."""
        end = self._form.header_end.encode()
        header, is_whole, rest = bytes(self._text).partition(end)
        if not is_whole:
            return None if self._may_go_on(header) else self._answer_has_no_header()
        written = _squeezed(header + end)
        is_a_call = re.search(rb"to=(?!user|assistant|commentary)", header)
        if is_a_call or written.endswith(_squeezed(self._form.opening.encode())):
            return self._enter(Phase.THINKING, rest)
        if b"commentary" in written and b"final" not in written:
            self._enter(Phase.THINKING, rest)
            self._is_aside = True
            return None
        return self._enter(Phase.ANSWERING, rest)

    def _may_go_on(self, header: bytes) -> bool:
        return len(header) <= _MAX_HEADER_BYTES

    def _answer_has_no_header(self) -> None:
        if self.phase is Phase.START:
            self._endings = []
        self._enter(Phase.ANSWERING, bytes(self._visible))

    def _read_thoughts(self, added: int) -> bool:
        """Returns whether they have ended."""
        for closer in self._closers:
            if (end := self._text.find(closer, -added - len(closer))) >= 0:
                self._note_thoughts(self._text[:end])
                self._was_interrupted, self.has_thought = False, True
                self._enter(Phase.GAP, bytes(self._text[end + len(closer) :]))
                return True
        return False

    def _note_thoughts(self, text: bytearray) -> None:
        # A model may repeat the opener that the prompt ends in.
        self._thoughts.append(
            _decode(text).strip().removeprefix(self._form.opening.strip()).strip()
        )

    def _read_answer(self, added: int) -> None:
        if self._was_interrupted and self._read_thoughts(added):
            return
        # The blank lines after the markers are not part of the answer, and so cannot stop it.
        if self._trims and not self._has_begun:
            if not self._text.strip():
                return
            # One space only parts it from a marker, and more are an indent.
            self._text = bytearray(re.sub(rb"^(\s*\n| (?! ))", b"", self._text))
            self._has_begun, added = True, len(self._text)
        found = [
            (at, stop)
            for stop in (*self._stops, *self._endings)
            if (at := self._text.find(stop, -added - len(stop))) >= 0
        ]
        if found:
            at, stop = min(found)
            self._text = self._text[:at].rstrip() if stop in self._endings else self._text[:at]
            self.ended = True


def _squeezed(text: bytes | bytearray) -> bytes:
    return b"".join(text.split())


def _decode(text: bytes | bytearray) -> str:
    """An incremental decoder holds back a last character that was cut in two."""
    return codecs.getincrementaldecoder("utf-8")(errors="replace").decode(text)
