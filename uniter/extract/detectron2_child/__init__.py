"""This program runs detectron2, in a child process with an environment of its own.

It runs on Python 3.11 or later, and imports only the standard library, torch, safetensors and
detectron2. The parent also uses `messages` and `tuning`, so those two do without detectron2.
"""

import os
import select
import socket
import threading
from typing import NoReturn

WATCH_MILLISECONDS = 200


def main(descriptor: int) -> NoReturn:
    """Answer requests on a socket until the parent closes it or dies."""
    connection = socket.socket(fileno=descriptor)
    threading.Thread(target=_exit_with_parent, args=(connection,), daemon=True).start()
    # These take seconds, during which the parent may die.
    from .messages import Message, receive, send
    from .service import Service

    service = Service()
    while True:
        request = receive(connection)
        arguments = {**request.fields, **request.tensors}
        try:
            reply = getattr(service, arguments.pop("method"))(**arguments)
        except Exception as error:
            reply = Message({"error": str(error), "type": type(error).__name__}, {})
        send(connection, reply)


def _exit_with_parent(connection: socket.socket) -> NoReturn:
    """Exit even in the middle of a batch, and even if a fork of the parent holds the connection."""
    parent, hang_up = os.getppid(), select.poll()
    hang_up.register(connection, select.POLLHUP)
    while not hang_up.poll(WATCH_MILLISECONDS) and os.getppid() == parent:
        pass
    os._exit(0)
