"""Low-latency collectives for PyTorch. Importing this registers the "flagline" backend."""

from flagline.collectives import backend as _backend
from flagline.collectives.communicator import Communicator
from flagline.ipc.errors import CollectiveError
from flagline.launch.init import init

__all__ = ["CollectiveError", "Communicator", "init"]

_backend.register()
