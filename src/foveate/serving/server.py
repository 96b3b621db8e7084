"""Running an application on uvicorn until a signal stops it."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from foveate.console import logger
from foveate.errors import FoveateError

_STOP_SIGNALS = [x for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP")]


def run_server(
    application: ASGIApp, host: str, port: int, page: str, shutdown_timeout: int | None = None
) -> None:
    """Serve until a signal arrives, and return once the requests in progress have finished.

    Args:
        page: The path of the page whose address is printed.
        shutdown_timeout: The seconds after which those requests are cancelled instead.
    """
    config = uvicorn.Config(
        application,
        ws="none",
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=shutdown_timeout,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again after its shutdown, which by default would skip all cleanup.
    with _open_listener(host, port) as listener, _handle_stop_signals(server.handle_exit):
        address, port, *_ = listener.getsockname()
        address = f"[{address}]" if ":" in address else address
        logger.info(f"Open http://{address}:{port}{page} and stop with Ctrl-C.")
        server.run([listener])


def _open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        cause = f"cannot be opened ({getattr(error, 'strerror', error)})"
        remedy = "Choose another port, or 0 for any free port"
        raise FoveateError(f"port {port} of {host}", cause, remedy) from error
    # asyncio does not set this on a socket of create_server, and each response would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _handle_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    is_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in _STOP_SIGNALS if is_main_thread else ():
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
