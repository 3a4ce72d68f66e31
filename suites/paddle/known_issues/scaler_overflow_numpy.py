"""At an overflow `GradScaler` calls float() on its scale, which fails since NumPy 2.4. Run: python FILE"""

from unittest.mock import patch

import paddle

layer = paddle.nn.Linear(2, 2)
optimizer = paddle.optimizer.SGD(parameters=layer.parameters())
# So that this also runs without a GPU, where the scaler would turn itself off.
with patch("paddle.amp.grad_scaler._dygraph_tracer"):
    scaler = paddle.amp.GradScaler(decr_every_n_nan_or_inf=1)
with paddle.amp.auto_cast():
    loss = layer(paddle.ones([1, 2])).sum()
scaler.scale(loss * float("inf")).backward()
scaler.step(optimizer)
scaler.update()
