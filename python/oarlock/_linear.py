"""Linear layers and their gradients."""

from typing import Any, Literal, TypeAlias, TypeVar

from oarlock._operators import call
from oarlock._packed_weight import Compute, PackedWeight

Array = TypeVar("Array")
Activation: TypeAlias = Literal["relu", "gelu", "gelu_tanh", "silu"]


def linear(
    x: Array,
    w: Array | PackedWeight,
    bias: Array | None = None,
    *,
    activation: Activation | None = None,
    compute: Compute | None = None,
    alpha: float = 1.0,
) -> Array:
    """activation(alpha * x @ w + bias), with floats in and out.

    Args:
        x: [..., K], float32, float64, float16 or bfloat16. The last two are summed in float32.
        w: [K, N], plain or packed. A PyTorch weight goes in as `w.T`.
        bias: [N].
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        compute: the arithmetic in between: "float", "int8", "int16", "int32" or "int32_ll". The
            default is the packed weight's, or else "float".

    Returns:
        y, [..., N].

    >>> x, w = np.array([[1.0, 2.0]]), np.array([[1.0, -1.0], [1.0, -1.0]])
    >>> ol.linear(x, w, np.array([0.5, 0.5]), activation="relu").tolist()
    [[3.5, 0.0]]
    """
    y: Array = call("linear", x, w, bias, _text(activation), _text(compute), alpha)[0]
    return y


def linear_backward(
    grad: Array,
    x: Array,
    w: Array | PackedWeight,
    bias: Array | None = None,
    *,
    activation: Activation | None = None,
    compute: Compute | None = None,
    alpha: float = 1.0,
) -> tuple[Array, Array, Array]:
    """The gradients of `linear`, taken in float, straight through any rounding.

    Args:
        grad: [..., N], the gradient for y.
        x, w, bias, activation, compute, alpha: as the forward call took them.

    Returns:
        (dx, dw, dbias): [..., K], [K, N] and [N]. The last is there even without a bias.

    >>> x, w = np.array([[1.0, 2.0]]), np.array([[3.0], [4.0]])
    >>> [each.tolist() for each in ol.linear_backward(np.ones((1, 1)), x, w)]
    [[[3.0, 4.0]], [[1.0], [2.0]], [1.0]]
    """
    dx, dw, dbias = call(
        "linear_backward", x, w, bias, grad, _text(activation), _text(compute), alpha
    )
    return dx, dw, dbias


def _text(choice: Any) -> str | None:
    # As text, whatever is not one of the names gets the error that lists them.
    return None if choice is None else str(choice)
