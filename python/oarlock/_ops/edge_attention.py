"""Attention along the edges of a graph, and its gradients."""

from collections.abc import Collection
from typing import Any

from oarlock._ops.callers import builtin

__all__ = ["edge_attention", "edge_attention_backward"]

_forward, _backward = builtin("edge_attention"), builtin("edge_attention_backward")


def edge_attention(
    q: Any,
    k: Any,
    v: Any,
    edge_index: Any,
    *,
    scale: float | None = None,
    score_vector: Any = None,
    negative_slope: float = 0.2,
    edge_features: Any = None,
    key_map: Any = None,
    value_map: Any = None,
    edge_mask: Any = None,
    gains: Any = None,
    return_weights: bool = False,
) -> Any:
    """For each target node, the sum of its sources' values, weighted by softmax over its edges.

    Edges may come in any order, and a repeated one counts each time. A node that no edge reaches
    gives zeros. Nothing of size E * H * D is stored.

    Args:
        q: [Nq, H, D], float32, float64, float16 or bfloat16. The last two are summed in float32,
            which is then the type of the weights and of `gains`.
        k: [Nk, H, D].
        v: [Nk, H, Dv].
        edge_index: [2, E], of integers: each edge's source, which is a row of k and v, above its
            target, which is a row of q.
        scale: multiplies each score. By default it is 1 / sqrt(D), or 1 with a `score_vector`.
        score_vector: [H, D]. With it, a score is score_vector · leaky_relu(query + key), as in GAT,
            and not query · key.
        negative_slope: that of the leaky_relu.
        edge_features: [E, F]. It needs one of the maps, or both.
        key_map, value_map: [F, H, D] and [F, H, Dv]. An edge's key and value gain its features
            times these.
        edge_mask: [E], of booleans or integers. An edge whose entry is zero is left out, whatever
            its ends are, and has the weight 0.
        gains: [E, H]. They multiply the weights after softmax, as dropout does.
        return_weights: also return the weights, [E, H], in the edges' order and before the gains.

    Returns:
        out, [Nq, H, Dv], or (out, weights).

    >>> q = k = np.zeros((2, 1, 4))
    >>> v = np.array([[[4.0]], [[8.0]]])
    >>> ol.edge_attention(q, k, v, [[0, 0, 1, 0], [1, 1, 1, 1]]).ravel().tolist()
    [0.0, 5.0]
    """
    results = _forward(
        q=q,
        k=k,
        v=v,
        edge_index=edge_index,
        score_vector=score_vector,
        edge_features=edge_features,
        key_map=key_map,
        value_map=value_map,
        edge_mask=edge_mask,
        gains=gains,
        scale=scale,
        negative_slope=negative_slope,
    )
    return results if return_weights else results[0]


def edge_attention_backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    weights: Any,
    edge_index: Any,
    *,
    scale: float | None = None,
    score_vector: Any = None,
    negative_slope: float = 0.2,
    edge_features: Any = None,
    key_map: Any = None,
    value_map: Any = None,
    edge_mask: Any = None,
    gains: Any = None,
    grad_weights: Any = None,
    wanted: Collection[str] | None = None,
) -> tuple[Any, ...]:
    """The gradients of `edge_attention`.

    Args:
        grad: [Nq, H, Dv], the gradient for `out`.
        q, k, v, edge_index, scale, score_vector, negative_slope, edge_features, key_map, value_map,
            edge_mask, gains: as the forward call took them.
        weights: as it returned them.
        grad_weights: [E, H], the gradient for the weights, if the loss depends on those too.
        wanted: the names of the gradients to compute, such as ["dq", "dk", "dv"].
            The others are None.

    Returns:
        (dq, dk, dv), and then dscore_vector, dedge_features, dkey_map, dvalue_map and dgains, each
        if its input is given.

    >>> q = k = v = np.ones((2, 1, 1))
    >>> edges = [[0, 0, 1, 0], [1, 1, 1, 1]]
    >>> out, weights = ol.edge_attention(q, k, v, edges, return_weights=True)
    >>> dq, dk, dv = ol.edge_attention_backward(np.ones_like(out), q, k, v, weights, edges)
    >>> dv.ravel().tolist()
    [0.75, 0.25]
    """
    gradients = _backward(
        grad=grad,
        q=q,
        k=k,
        v=v,
        weights=weights,
        edge_index=edge_index,
        score_vector=score_vector,
        edge_features=edge_features,
        key_map=key_map,
        value_map=value_map,
        edge_mask=edge_mask,
        gains=gains,
        scale=scale,
        negative_slope=negative_slope,
        grad_weights=grad_weights,
        wanted=wanted,
    )
    options = score_vector, edge_features, key_map, value_map, gains
    given = zip(gradients[3:], options, strict=True)
    return (*gradients[:3], *(own for own, option in given if option is not None))
