"""A worker's loop: it executes rank 0's commands, and ends when rank 0 does."""

import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import NoReturn

from draftwood.core.errors import DraftwoodError, DraftwoodWarning
from draftwood.models.registry import parse_model
from draftwood.parallel.launch import Channel, Message, Placement, encode
from draftwood.parallel.supervisor import CAUSE_SECONDS, CollectiveError, describe_error
from draftwood.weights.checkpoint import Checkpoint


def serve_rank_0(channel: Channel, placement: Placement, open_checkpoint: Callable[..., Checkpoint]) -> None:
    """Returns after a clean shutdown. After any failure it exits the process."""
    inbox = SimpleQueue[Message]()
    receiver = threading.Thread(target=_receive, args=[channel, inbox], name="draftwood rank 0", daemon=True)
    receiver.start()
    warnings.simplefilter("ignore", DraftwoodWarning)  # rank 0 gives the same ones
    try:
        # These import PyTorch, which takes seconds. Rank 0 is doing the same, so its first message comes no sooner.
        from draftwood.parallel.group import join_store, torchrun_store
        from draftwood.parallel.rank import Rank, RankSettings

        message = inbox.get()
        checkpoint = open_checkpoint(**message["names"])
        config = parse_model(checkpoint.config, checkpoint.name)
        store = join_store(message["port"]) if message["port"] else torchrun_store()
        rank = Rank(checkpoint, config, RankSettings(**message["settings"]), placement, store)
        channel.send(encode({"reply": rank.fingerprint()}))
        # A supervisor signals all ranks at once, and rank 0 needs its workers to finish the requests in flight.
        with suppress(ValueError):  # only the main thread may do this
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
        while "stop" not in (message := inbox.get()):
            result = rank.execute(message["commands"])
            if message["reply"]:
                channel.send(encode({"reply": result}))
            del result
        receiver.join()
        rank.group.close()
    except Exception as error:
        if isinstance(error, CollectiveError | ConnectionError):
            time.sleep(CAUSE_SECONDS / 2)  # let rank 0 hear of the rank at fault first
        elif not isinstance(error, DraftwoodError):
            traceback.print_exc()
        with suppress(OSError):
            channel.send(encode({"error": describe_error(error)}))
        _exit()


def _receive(channel: Channel, inbox: SimpleQueue[Message]) -> None:
    """Runs on its own thread, so that losing rank 0 ends the process even during loading or a stuck collective."""
    try:
        while "stop" not in (message := channel.receive()):
            inbox.put(message)
    except OSError:
        _exit("error: A worker stops, because rank 0 has died, failed or lost another rank.\n")
    # Wait for rank 0 to close the socket. Exiting before it has told every worker to stop would count as a failure.
    with suppress(OSError):
        channel.receive()
    inbox.put(message)


def _exit(words: str = "") -> NoReturn:
    """Exit at once, skipping the group's destructor, which would wait for the other ranks."""
    with suppress(OSError, ValueError):
        sys.stderr.write(words)
        sys.stderr.flush()
    os._exit(1)
