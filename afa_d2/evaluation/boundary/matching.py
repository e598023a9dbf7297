"""Incremental maximum-weight bipartite matching of predicted and ground-truth boundary pixels.

The matching maximises Σ (L − round(100·distance)) over pairs within the tolerance, where L is large
enough that the number of pairs takes priority. As in the Hungarian algorithm, every node has a
potential y ≥ 0. The matching is optimal if y_i + y_j ≥ weight on every edge, equality holds on
every matched edge, and y = 0 on every unmatched node. Each threshold adds and removes a few
predicted pixels, and a local shortest-path search from each restores these conditions.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit
from scipy.sparse import csr_array

_NO_NODE = -1
_INFINITY = 1 << 40
# A heap key is a distance in the high bits and a node index in the low bits.
_NODE_BITS = 31
_NODE_MASK = (1 << _NODE_BITS) - 1

# The rows of the solver's (7, nodes) state array. The caller allocates it for the Numba kernels.
_ACTIVE = 0  # 1 if the node is in the graph at the current threshold, otherwise 0
_MATE = 1  # the matched node, or _NO_NODE
_POTENTIAL = 2
_DISTANCE = 3  # from the root of the current search, or _INFINITY
_PARENT = 4  # the predecessor on the shortest path
_VISITED = 5  # a list of the nodes with a finite distance
_ORPHANS = 6  # a list of the nodes whose mate was removed at the current threshold
_STATE_ROW_COUNT = 7


class MatchCounts(NamedTuple):
    """The number of matched pixels at each of T thresholds.

    Attributes:
        ground_truth: (T,) matched ground-truth pixels, summed over the annotators.
        predicted: (T,) predicted pixels that match at least one annotator.
    """

    ground_truth: np.ndarray
    predicted: np.ndarray


class _Graph(NamedTuple):
    """A bipartite graph in CSR format, in which predicted nodes precede ground-truth nodes.

    Attributes:
        edge_starts: (nodes + 1,) the index of each node's first edge.
        neighbors: (edges,) the target node of each edge.
        weights: (edges,) the weight of each edge.
    """

    edge_starts: np.ndarray
    neighbors: np.ndarray
    weights: np.ndarray


def match_boundaries(
    pixel_indices: np.ndarray, is_predicted: np.ndarray, ground_truth: np.ndarray, radius: float
) -> MatchCounts:
    """Match the predicted pixels of each threshold to each annotator's pixels.

    Args:
        pixel_indices: (P,) flat indices into an (H, W) map, in descending order of probability.
            Ties between matchings are broken in favour of earlier pixels.
        is_predicted: (T, P) bool, whether each pixel is a boundary at each threshold.
        ground_truth: (A, H, W) bool. A margin wider than ``radius`` must contain neither
            ground-truth nor predicted pixels.
        radius: the maximum distance between matched pixels.
    """
    threshold_count, predicted_count = is_predicted.shape
    max_offset = int(radius)
    offset_range = slice(-max_offset, max_offset + 1)
    row_offsets, column_offsets = np.mgrid[offset_range, offset_range].reshape(2, -1)
    distances = np.hypot(row_offsets, column_offsets)
    is_in_range = distances <= radius
    flat_offsets = (row_offsets * ground_truth.shape[2] + column_offsets)[is_in_range]
    offset_costs = np.rint(100 * distances[is_in_range]).astype(np.int64)
    offset_weights = math.ceil(1e4 * radius) - offset_costs

    node_by_pixel = np.full(ground_truth[0].size, _NO_NODE, np.int32)
    node_by_pixel[pixel_indices] = np.arange(predicted_count)
    is_toggled = np.diff(is_predicted, axis=0, prepend=False)
    toggle_indices = np.flatnonzero(is_toggled)
    toggle_thresholds, toggled_nodes = np.divmod(toggle_indices, max(predicted_count, 1))
    toggle_starts = np.searchsorted(toggle_thresholds, np.arange(threshold_count + 1))

    pair_counts = np.zeros(threshold_count, np.int64)
    is_matched = np.zeros(is_predicted.shape, bool)
    for annotation in ground_truth:
        candidate_nodes = node_by_pixel[np.flatnonzero(annotation)[:, None] + flat_offsets]
        graph = _build_graph(candidate_nodes, offset_weights, predicted_count)
        node_count = len(graph.edge_starts) - 1
        _match_incrementally(
            edge_starts=graph.edge_starts,
            neighbors=graph.neighbors,
            weights=graph.weights,
            toggled_nodes=toggled_nodes,
            toggle_starts=toggle_starts,
            state=np.zeros((_STATE_ROW_COUNT, node_count), np.int64),
            heap=np.zeros(len(graph.neighbors) + 1, np.int64),
            pair_counts=pair_counts,
            is_matched=is_matched,
        )
    return MatchCounts(ground_truth=pair_counts, predicted=np.count_nonzero(is_matched, axis=1))


def _build_graph(
    candidate_nodes: np.ndarray, offset_weights: np.ndarray, predicted_count: int
) -> _Graph:
    """Connect each of G ground-truth pixels to the predicted pixels within the tolerance.

    Args:
        candidate_nodes: (G, O), the predicted node at each of O offsets, or `_NO_NODE`.
        offset_weights: (O,), the edge weight for each offset.
        predicted_count: the number of predicted nodes.
    """
    ground_truth_nodes, offset_indices = np.nonzero(candidate_nodes != _NO_NODE)
    predicted_nodes = candidate_nodes[ground_truth_nodes, offset_indices]
    by_ground_truth = csr_array(
        (offset_weights[offset_indices], (ground_truth_nodes, predicted_nodes)),
        shape=(len(candidate_nodes), predicted_count),
    )
    by_prediction = by_ground_truth.tocsc()
    edge_starts = np.append(by_prediction.indptr, by_prediction.nnz + by_ground_truth.indptr[1:])
    neighbors = np.append(by_prediction.indices + predicted_count, by_ground_truth.indices)
    weights = np.append(by_prediction.data, by_ground_truth.data)
    return _Graph(
        edge_starts=edge_starts.astype(np.int64),
        neighbors=neighbors.astype(np.int32),
        weights=weights.astype(np.int32),
    )


@njit(cache=True, nogil=True)
def _match_incrementally(
    edge_starts: np.ndarray,
    neighbors: np.ndarray,
    weights: np.ndarray,
    toggled_nodes: np.ndarray,
    toggle_starts: np.ndarray,
    state: np.ndarray,
    heap: np.ndarray,
    pair_counts: np.ndarray,
    is_matched: np.ndarray,
) -> None:
    """Match one annotator at every threshold, and accumulate the results.

    Args:
        edge_starts, neighbors, weights: the fields of a `_Graph`.
        toggled_nodes: the predicted nodes that are added or removed, ordered by threshold.
        toggle_starts: (T + 1,) the index of each threshold's first entry in ``toggled_nodes``.
        state: (7, nodes) zeros, used as scratch memory.
        heap: (edges + 1,) scratch memory.
        pair_counts: (T,), incremented by the number of matched pairs.
        is_matched: (T, P) bool, set for the matched predicted nodes.
    """
    active = state[_ACTIVE]
    mate = state[_MATE]
    potential = state[_POTENTIAL]
    distance = state[_DISTANCE]
    orphans = state[_ORPHANS]
    node_count = len(active)
    predicted_count = is_matched.shape[1]
    for node in range(node_count):
        active[node] = node >= predicted_count
        mate[node] = _NO_NODE
        distance[node] = _INFINITY

    for threshold_index in range(len(pair_counts)):
        start = toggle_starts[threshold_index]
        stop = toggle_starts[threshold_index + 1]
        # Nodes are removed first, but their mates are rematched last, because an added node often
        # replaces a removed one.
        orphan_count = 0
        for index in range(start, stop):
            node = toggled_nodes[index]
            active[node] = -1 - active[node]  # pending: −2 for removal, −1 for insertion
            if mate[node] != _NO_NODE:
                orphans[orphan_count] = mate[node]
                orphan_count += 1
                mate[mate[node]] = _NO_NODE
                mate[node] = _NO_NODE
        for index in range(start, stop + orphan_count):
            if index < stop:
                node = toggled_nodes[index]
                active[node] += 2
                potential[node] = 0
                for edge in range(edge_starts[node], edge_starts[node + 1]):
                    min_feasible_potential = weights[edge] - potential[neighbors[edge]]
                    potential[node] = max(potential[node], min_feasible_potential)
            else:
                node = orphans[index - stop]
            if active[node] == 1 and mate[node] == _NO_NODE and potential[node] > 0:
                _augment_matching(node, edge_starts, neighbors, weights, state, heap)
        for node in range(predicted_count, node_count):
            if mate[node] != _NO_NODE:
                pair_counts[threshold_index] += 1
                is_matched[threshold_index, mate[node]] = True


@njit(cache=True, nogil=True)
def _augment_matching(
    root: int,
    edge_starts: np.ndarray,
    neighbors: np.ndarray,
    weights: np.ndarray,
    state: np.ndarray,
    heap: np.ndarray,
) -> None:
    """Match the unmatched node ``root`` or reduce its potential to 0.

    This runs Dijkstra's algorithm on the edge slacks. The shortest alternating path ends at an
    unmatched node of the opposite partition, or at a node of the root's partition whose potential
    reaches 0 and which is then unmatched. ``path_end`` is the former, or the mate of the latter.
    """
    active = state[_ACTIVE]
    mate = state[_MATE]
    potential = state[_POTENTIAL]
    distance = state[_DISTANCE]
    parent = state[_PARENT]
    visited = state[_VISITED]
    visited_count = 0
    heap_size = 0
    node = root
    node_distance = 0
    best_cost = potential[root]
    path_end = _NO_NODE
    while True:
        for edge in range(edge_starts[node], edge_starts[node + 1]):
            neighbor = neighbors[edge]
            length = node_distance + potential[node] + potential[neighbor] - weights[edge]
            if active[neighbor] != 1 or length >= best_cost or length >= distance[neighbor]:
                continue
            if distance[neighbor] == _INFINITY:
                visited[visited_count] = neighbor
                visited_count += 1
            distance[neighbor] = length
            parent[neighbor] = node
            cost = length if mate[neighbor] == _NO_NODE else length + potential[mate[neighbor]]
            if cost < best_cost:
                best_cost = cost
                path_end = neighbor
            if length < best_cost:
                _push_key(heap, heap_size, (length << _NODE_BITS) | neighbor)
                heap_size += 1
        node = _NO_NODE
        while heap_size and node == _NO_NODE and (heap[0] >> _NODE_BITS) < best_cost:
            node_distance = heap[0] >> _NODE_BITS
            neighbor = heap[0] & _NODE_MASK
            heap_size -= 1
            _replace_min_key(heap, heap_size, heap[heap_size])
            if node_distance == distance[neighbor]:  # Otherwise the heap entry is stale.
                node = mate[neighbor]
        if node == _NO_NODE:
            break

    # Update the potentials, so that every edge of the path has zero slack.
    potential[root] -= best_cost
    for index in range(visited_count):
        neighbor = visited[index]
        if distance[neighbor] < best_cost:
            potential[neighbor] += best_cost - distance[neighbor]
            potential[mate[neighbor]] -= best_cost - distance[neighbor]
        distance[neighbor] = _INFINITY

    # Exchange the matched and the unmatched edges of the path.
    if path_end != _NO_NODE and mate[path_end] != _NO_NODE:
        mate[mate[path_end]] = _NO_NODE
    while path_end != _NO_NODE:
        node = parent[path_end]
        previous_mate = mate[node]
        mate[node] = path_end
        mate[path_end] = node
        path_end = previous_mate


# Numba supports heapq only on lists, which would have to be allocated for each search.
@njit(cache=True, nogil=True)
def _push_key(heap: np.ndarray, heap_size: int, key: int) -> None:
    index = heap_size
    while index and key < heap[(index - 1) // 2]:
        parent_index = (index - 1) // 2
        heap[index] = heap[parent_index]
        index = parent_index
    heap[index] = key


@njit(cache=True, nogil=True)
def _replace_min_key(heap: np.ndarray, heap_size: int, key: int) -> None:
    index = 0
    child_index = 1
    while child_index < heap_size:
        is_right_smaller = child_index + 1 < heap_size and heap[child_index + 1] < heap[child_index]
        child_index += is_right_smaller
        if key <= heap[child_index]:
            break
        heap[index] = heap[child_index]
        index = child_index
        child_index = 2 * index + 1
    heap[index] = key
