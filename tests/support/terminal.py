"""The command on a pseudo-terminal, with an emulator that shows what a user would see."""

import fcntl
import os
import pty
import select
import signal
import struct
import termios
import time

import command
import pyte

COLUMNS, ROWS = 60, 20


def _take_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


class Screen(pyte.HistoryScreen):
    def __init__(self):
        super().__init__(COLUMNS, ROWS, history=10**4)
        self.feed = pyte.ByteStream(self).feed

    def rows(self):
        """With those that have scrolled away."""
        return [*self.history.top, *(self.buffer[row] for row in range(ROWS))]

    def text(self):
        return "\n".join("".join(row[x].data for x in range(COLUMNS)).rstrip() for row in self.rows()).rstrip()

    def style_of(self, word):
        """That of its first character, where it last appears."""
        found = ((row, "".join(row[x].data for x in range(COLUMNS)).find(word)) for row in reversed(self.rows()))
        return next(row[column] for row, column in found if column >= 0)


class Terminal:
    def __init__(self, *arguments, **options):
        self._end, other = pty.openpty()
        fcntl.ioctl(other, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        unset = ("COLUMNS", "LINES", "NO_COLOR")
        environment = {name: value for name, value in os.environ.items() if name not in unset} | {"TERM": "xterm"}
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), other)
        self.process = command.start(
            *arguments, env=environment, start_new_session=True, preexec_fn=_take_terminal, **ends, **options
        )
        os.close(other)
        self.screen, self.received = Screen(), b""
        self.screen.write_process_input = self.type  # it answers where the cursor is
        self._prompts = 0

    def type(self, keys):
        os.write(self._end, keys.encode())

    def read_until(self, condition):
        deadline = time.monotonic() + 90
        while select.select([self._end], [], [], 0.05)[0] or not condition():
            assert time.monotonic() < deadline, self.screen.text()
            if select.select([self._end], [], [], 0)[0]:
                self.received += (data := os.read(self._end, 2**16))
                self.screen.feed(data)

    def wait_for(self, text):
        self.read_until(lambda: text in self.screen.text())

    def next_prompt(self):
        """The editor turns bracketed paste on each time that it starts."""
        self._prompts += 1
        self.read_until(lambda: self.received.count(b"\x1b[?2004h") >= self._prompts and self.screen.text()[-1] == ">")

    def enter(self, keys):
        self.type(keys + "\r")
        self.next_prompt()

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._end)
