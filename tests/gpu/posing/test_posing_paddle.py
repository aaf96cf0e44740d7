from types import SimpleNamespace

import numpy as np

import needs
import oarlock as ol

needs.packages("paddle")
import paddle

from oarlock._frameworks import paddle_bridge


def result_and_gradient():
    x = paddle.to_tensor(np.random.default_rng(0).random((20, 4)), stop_gradient=False)
    out = ol.sparse_attention(x, x, x, ol.Pattern.causal(20))
    return out.numpy(), paddle.grad(out.sin().sum(), x)[0].numpy()


def test_results_and_gradients_are_the_cpus(monkeypatch, as_cuda, emulator):
    expected = result_and_gradient()
    place, export, empty = type(paddle.ones([]).place), paddle_bridge.to_dlpack, paddle.empty
    stream = SimpleNamespace(stream_base=SimpleNamespace(raw_stream=0x5700))
    monkeypatch.setattr(place, "is_gpu_place", lambda _: True)
    monkeypatch.setattr(place, "gpu_device_id", lambda _: 0)
    monkeypatch.setattr(paddle.device, "current_stream", lambda _: stream)
    monkeypatch.setattr(paddle, "empty", lambda shape, dtype, device: empty(shape, dtype))
    monkeypatch.setattr(paddle_bridge, "to_dlpack", lambda x: as_cuda(export(x)))
    emulator.stream = None
    np.testing.assert_allclose(result_and_gradient(), expected, rtol=1e-12)
    assert emulator.stream == 0x5700
