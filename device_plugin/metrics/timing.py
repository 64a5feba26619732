"""Times the kubelet's calls. This is on the path of every Allocate, so it only counts."""

import bisect
import copy
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc
import msgspec

BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)  # Seconds.


class Tally(msgspec.Struct):
    counts: list[int]  # Calls in each bucket, and then those past the last bound.
    seconds: float = 0
    failures: int = 0


class RpcTimer(grpc.ServerInterceptor):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tallies: dict[str, Tally] = {}

    def tallies(self) -> dict[str, Tally]:
        """By the method's short name, such as Allocate."""
        with self._lock:
            return copy.deepcopy(self._tallies)

    def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Any], handler_call_details: Any
    ) -> Any:
        handler = continuation(handler_call_details)
        if handler is None or handler.unary_unary is None:
            return handler

        def timed(request: object, context: grpc.ServicerContext) -> object:
            start, failed = time.perf_counter(), True
            try:
                reply = handler.unary_unary(request, context)
                failed = False
                return reply
            finally:
                self._count(handler_call_details.method, time.perf_counter() - start, failed)

        return grpc.unary_unary_rpc_method_handler(
            timed, handler.request_deserializer, handler.response_serializer
        )

    def _count(self, method: str, seconds: float, failed: bool) -> None:
        name = method.rpartition("/")[2]
        with self._lock:
            if name not in self._tallies:
                self._tallies[name] = Tally([0] * (len(BOUNDS) + 1))
            tally = self._tallies[name]
            tally.counts[bisect.bisect_left(BOUNDS, seconds)] += 1
            tally.seconds += seconds
            tally.failures += failed
