"""A call's two passes, each with its exchange. They are one function, so no error gets past it."""

from dataclasses import dataclass
from typing import Any

import torch

import oarlock as ol
from oarlock.distributed._exchange import Fetch, GiveBack
from oarlock.distributed._plan import Plan
from oarlock.distributed._team import Stage, Team


@dataclass(frozen=True)
class Job:
    team: Team
    plan: Plan
    # As bytes, [B, this rank's keys, 1], if any rank has one.
    key_mask: torch.Tensor | None
    # The same on all ranks.
    keys_need_gradient: bool
    options: dict[str, Any]


class Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, q: Any, k: Any, v: Any, bias: Any, job: Job) -> tuple[Any, Any]:
        team, plan = job.team, job.plan
        with team.step(Stage.FORWARD):
            fetches = [Fetch(plan.route, k, v)]
            if job.key_mask is not None:
                fetches.append(Fetch(plan.route, job.key_mask))
        for fetch in fetches:
            fetch.run(team)
        with team.step(Stage.FORWARD):
            k, v = fetches[0].results()
            mask = None if job.key_mask is None else fetches[1].results()[0][..., 0]
            del fetch, fetches
            out, lse = ol.sparse_attention(
                q, k, v, plan.pattern, key_mask=mask, bias=bias, return_lse=True, **job.options
            )
        context.job = job
        context.set_materialize_grads(False)
        context.save_for_backward(q, k, v, bias, mask, out, lse)
        return out, lse

    @staticmethod
    def backward(context: Any, grad: Any, grad_lse: Any) -> tuple[Any, ...]:
        job = context.job
        if not job.keys_need_gradient:
            dq, _, _, dbias = _own_gradients(context, grad, grad_lse)
            return dq, None, None, dbias, None
        with job.team.step(Stage.BACKWARD):
            dq, dk, dv, dbias = _own_gradients(context, grad, grad_lse)
            transfer = GiveBack(job.plan.route, dk, dv)
        transfer.run(job.team)
        return dq, *transfer.results(), dbias, None


def _own_gradients(context: Any, grad: Any, grad_lse: Any) -> tuple[Any, ...]:
    """What this rank's rows give to q, to all the keys and values that it has, and to bias."""
    q, k, v, bias, mask, out, lse = context.saved_tensors
    # Autocast may have run the forward pass in another type than the inputs'.
    with torch.autocast(out.device.type, enabled=False):
        dq, dk, dv, *dbias = ol.sparse_attention_backward(
            torch.zeros_like(out) if grad is None else grad,
            q.to(out.dtype),
            k.to(out.dtype),
            v.to(out.dtype),
            out,
            lse,
            context.job.plan.pattern,
            key_mask=mask,
            bias=None if bias is None else bias.to(out.dtype),
            grad_lse=grad_lse,
            wanted=None if context.needs_input_grad[3] else ("dq", "dk", "dv"),
            **context.job.options,
        )
    return dq, dk.to(k.dtype), dv.to(v.dtype), dbias[0] if dbias else None
