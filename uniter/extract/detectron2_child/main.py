"""The child's life: it answers requests until its parent closes the connection or dies."""

import os
import select
import socket
import threading
from typing import NoReturn

WATCH_MILLISECONDS = 200


def main(descriptor: int) -> NoReturn:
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
