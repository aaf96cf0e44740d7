"""The memory of choosing keys and attending to them, at the size of an indexer. For Linux."""

import argparse
from collections.abc import Callable
from typing import Any

import oarlock as ol
from chosen_pairs import random
from peak_memory import with_peak


def report(name: str, call: Callable[[], Any]) -> Any:
    result, peak = with_peak(call)
    print(f"{name}: {peak} MiB, of which the result is {result.nbytes >> 20}")
    return result


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=4096)
    parser.add_argument("--keys", type=int, default=131072)
    options = parser.parse_args(arguments)
    q = random("bfloat16", 32, options.queries, 128)
    k, v = random("bfloat16", 2, 2, options.keys, 128)
    shared: dict[str, Any] = {"causal": True, "compute": "bfloat16"}
    indices = report(
        "top_keys", lambda: ol.top_keys(q, k[:1], 2048, weights=q[..., 0], relu=True, **shared)
    )
    report("selected_attention", lambda: ol.selected_attention(q[:16], k, v, indices, **shared))


if __name__ == "__main__":
    main()
