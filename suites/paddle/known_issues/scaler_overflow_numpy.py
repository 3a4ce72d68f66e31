"""At an overflow `GradScaler` calls float() on its scale, which fails since NumPy 2.4. Run: python FILE"""

import paddle

layer = paddle.nn.Linear(2, 2)
optimizer = paddle.optimizer.SGD(parameters=layer.parameters())
with paddle.amp.auto_cast():
    loss = layer(paddle.ones([1, 2])).sum()
scaler = paddle.amp.GradScaler(decr_every_n_nan_or_inf=1)
if not scaler.is_enable():
    # Without a GPU the scaler turns itself off. This is the call that fails in `update`.
    float(paddle.to_tensor([1024.0]))
scaler.scale(loss * float("inf")).backward()
scaler.step(optimizer)
scaler.update()
