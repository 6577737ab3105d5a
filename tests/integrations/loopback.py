"""Left to itself, a store of torch listens on every address. All Ray workers load this, so it imports torch late."""

import importlib.machinery
import socket
import sys

RENDEZVOUS = "torch.distributed.rendezvous"


def loopback_store(port=0, **options):
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", port))
    port = listener.getsockname()[1]
    return TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), **options
    )


def keep_stores_on_loopback():
    """For processes that another launcher starts, and whose rank 0 therefore makes the store."""
    assert RENDEZVOUS not in sys.modules
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name, path, target=None):
        if name != RENDEZVOUS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        as_usual = module._create_c10d_store

        def create(host, port, rank, world_size, timeout, *rest):
            if rank == 0:
                return loopback_store(port, world_size=world_size, timeout=timeout)
            return as_usual(host, port, rank, world_size, timeout, *rest)

        module._create_c10d_store = create
