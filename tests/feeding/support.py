"""Calls on a feeder's service, without gRPC."""

import asyncio

from headrace._wire.frames import WireFrame


class Call:
    """A read whose trainer takes frames only once it is `awake`."""

    def __init__(self, service, request):
        self.got, self.awake = [], asyncio.Event()
        self.call = asyncio.ensure_future(service.Read(request, self))

    async def write(self, wire):
        await self.awake.wait()
        self.got.append(WireFrame.from_wire(wire).frame.first_step)

    async def abort(self, code, *_):
        self.got.append(code.name)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.05)  # for whatever should not follow
