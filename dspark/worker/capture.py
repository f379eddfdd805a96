"""The event wait and event record nodes that order a CUDA graph among the worker's calls.

An event node between two kernels costs about 3 µs, so the wait node is the graph's root. No call
knows whether it is the graph's last, so the record node is a leaf, which each call re-parents to
its own last nodes. PyTorch can only append nodes, so this module uses the CUDA driver API.
"""

import ctypes
from ctypes import byref, c_size_t, c_void_p
from typing import NamedTuple

import torch

from dspark.kernels.runtime.driver import call_driver


class CaptureInfo(NamedTuple):
    capture_id: int  # unique in the process
    graph: c_void_p
    last_nodes: list[int]


def get_capture_info(stream: torch.cuda.Stream) -> CaptureInfo:
    status, capture_id, graph = ctypes.c_int(), ctypes.c_uint64(), c_void_p()
    nodes, num_nodes = ctypes.POINTER(c_void_p)(), c_size_t()
    results = map(byref, (status, capture_id, graph, nodes, num_nodes))
    call_driver("cuStreamGetCaptureInfo_v2", c_void_p(stream.cuda_stream), *results)
    return CaptureInfo(capture_id.value, graph, nodes[: num_nodes.value])


def _get_root_nodes(graph: c_void_p) -> list[int]:
    num_nodes = c_size_t()
    call_driver("cuGraphGetRootNodes", graph, None, byref(num_nodes))
    roots = (c_void_p * num_nodes.value)()
    call_driver("cuGraphGetRootNodes", graph, roots, byref(num_nodes))
    return list(roots)


def _update_edge(action: str, graph: c_void_p, source: int, destination: int) -> None:
    endpoints = byref(c_void_p(source)), byref(c_void_p(destination))
    call_driver(f"cuGraph{action}Dependencies", graph, *endpoints, c_size_t(1))


def _add_capture_dependency(stream: torch.cuda.Stream, node: int) -> None:
    """Add `node` to the dependencies of the next node that `stream` captures."""
    handle = c_void_p(stream.cuda_stream)
    call_driver("cuStreamUpdateCaptureDependencies", handle, byref(c_void_p(node)), c_size_t(1), 0)


class CapturedEvent:
    """Nodes by which every replay waits for `event` first, and records it after its last call."""

    def __init__(self, event: torch.cuda.Event) -> None:
        self._event, self._capture_id, self._record_node = event, -1, 0
        # The stream of the previous call, and its last nodes.
        self._last_call: tuple[torch.cuda.Stream | None, list[int]] = None, []

    def begin_call(self, stream: torch.cuda.Stream) -> None:
        capture, (last_stream, nodes) = get_capture_info(stream), self._last_call
        if capture.capture_id != self._capture_id:
            self._capture_id, self._last_call = capture.capture_id, (stream, [])
            if capture.last_nodes:
                wait_node = self._add_node("cuGraphAddEventWaitNode", capture)
                for root in set(_get_root_nodes(capture.graph)) - {wait_node}:
                    _update_edge("Add", capture.graph, wait_node, root)
            else:
                self._event.wait(stream)
            self._record_node = self._add_node("cuGraphAddEventRecordNode", capture)
        elif stream != last_stream:  # another branch of the graph
            for node in set(nodes) - set(capture.last_nodes):
                _add_capture_dependency(stream, node)

    def end_call(self, stream: torch.cuda.Stream) -> None:
        capture, previous_nodes = get_capture_info(stream), set(self._last_call[1])
        self._last_call, current_nodes = (stream, capture.last_nodes), set(capture.last_nodes)
        for action, nodes in (
            ("Add", current_nodes - previous_nodes),
            ("Remove", previous_nodes - current_nodes),
        ):
            for node in nodes:
                _update_edge(action, capture.graph, node, self._record_node)

    def _add_node(self, function_name: str, capture: CaptureInfo) -> int:
        node, event = c_void_p(), c_void_p(self._event.cuda_event)
        call_driver(function_name, byref(node), capture.graph, None, c_size_t(0), event)
        return node.value or 0
