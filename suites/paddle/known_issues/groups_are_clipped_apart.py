"""With parameter groups, `ClipGradByGlobalNorm` takes the norm of each group alone. Run: python FILE"""

import paddle

first, second = (paddle.create_parameter([1], "float32", is_bias=True) for _ in range(2))
groups = [{"params": [first]}, {"params": [second]}]
optimizer = paddle.optimizer.Momentum(1.0, parameters=groups, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
(3 * first + 4 * second).backward()
optimizer.step()
update = [round(-first.item(), 3), round(-second.item(), 3)]
assert update == [0.6, 0.8], f"the update is {update}, and the gradient [3, 4] clipped to a norm of 1 is [0.6, 0.8]"
